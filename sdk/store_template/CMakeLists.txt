# Copy this directory to start a store:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
#   mkdir trial && shardkeep check-plugin build/flat.so --url flat://trial
cmake_minimum_required(VERSION 3.22)
project(FlatStore LANGUAGES C)

find_package(Shardkeep REQUIRED)
shardkeep_add_store(flat flat.c)
