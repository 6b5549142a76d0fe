# Builds against an installed Shardkeep alone:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(Int8Shard LANGUAGES CXX)

find_package(Shardkeep REQUIRED)
shardkeep_add_strategy(int8_shard int8_shard.cpp)
