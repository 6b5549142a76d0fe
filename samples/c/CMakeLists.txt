# Builds against an installed Shardkeep alone:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(FitCubic LANGUAGES C)

find_package(Shardkeep REQUIRED)
add_executable(fit_cubic fit_cubic.c)
set_target_properties(fit_cubic PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(fit_cubic PRIVATE Shardkeep::shardkeep)
