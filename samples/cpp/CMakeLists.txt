# Builds against an installed Shardkeep and libtorch:
#   cmake -S . -B build "-DCMAKE_PREFIX_PATH=<the installed tree>;<libtorch>" && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(TrainGpt LANGUAGES CXX)

find_package(Shardkeep REQUIRED COMPONENTS libtorch)
add_executable(train_gpt train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE Shardkeep::libtorch)
