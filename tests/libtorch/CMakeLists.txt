# A project of its own, so that the adapter and its sample are built as users build them.
cmake_minimum_required(VERSION 3.22)
project(ShardkeepLibtorchTests LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(Shardkeep REQUIRED COMPONENTS libtorch)
add_subdirectory(../../samples/cpp sample)

find_package(GTest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(libtorch_tests ${sources})
set_target_properties(libtorch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(libtorch_tests PRIVATE Shardkeep::libtorch GTest::gtest_main)
