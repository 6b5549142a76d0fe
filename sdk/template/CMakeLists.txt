# Copy this directory to start a strategy:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
#   shardkeep check-plugin build/minimal.so
cmake_minimum_required(VERSION 3.22)
project(MinimalStrategy LANGUAGES C)

find_package(Shardkeep REQUIRED)
shardkeep_add_strategy(minimal minimal.c)
