# Builds against an installed Shardkeep alone:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(HybridShard LANGUAGES CXX)

find_package(Shardkeep REQUIRED)
shardkeep_add_strategy(hybrid_shard hybrid_shard.cpp)
