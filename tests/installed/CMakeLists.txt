# What is built against an installed tree alone, as users build it.
cmake_minimum_required(VERSION 3.22)
project(AgainstInstalledShardkeep LANGUAGES C CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/plugins")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(Shardkeep REQUIRED)
foreach(strategy diloco hybrid_shard int8_shard)
  add_subdirectory(../../samples/${strategy} ${strategy})
endforeach()
add_subdirectory(../../samples/cpp cpp)

add_library(lender_suite SHARED ../lender/suite.cpp)
target_compile_features(lender_suite PRIVATE cxx_std_20)
target_link_libraries(lender_suite PRIVATE Shardkeep::sdk)
set_target_properties(lender_suite PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_NVCC_EXECUTABLE)
  add_subdirectory(../../samples/cuda cuda)
  # The first is only linked, since it needs a GPU. The second has the lender's source on the host.
  add_executable(nccl_suite ../lender/nccl_suite.cpp)
  target_link_libraries(nccl_suite PRIVATE lender_suite Shardkeep::nccl)
  get_target_property(nccl shardkeep_nccl SOURCE_DIR)
  file(GLOB sources ${nccl}/src/*.cpp)
  add_executable(nccl_suite_on_host ${sources} ../lender/nccl_on_host.cpp ../lender/nccl_suite.cpp)
  set_target_properties(nccl_suite nccl_suite_on_host PROPERTIES UNITY_BUILD ON CXX_STANDARD 20)
  target_include_directories(nccl_suite_on_host PRIVATE ${nccl}/include ${nccl}/src)
  target_include_directories(nccl_suite_on_host SYSTEM
    PRIVATE ${SHARDKEEP_NCCL_HEADERS} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(nccl_suite_on_host PRIVATE lender_suite Shardkeep::shardkeep)
endif()

# Only linked, since it needs a GPU.
if(TARGET Shardkeep::libtorch_nccl)
  add_executable(nccl_world nccl_world.cpp)
  target_link_libraries(nccl_world PRIVATE Shardkeep::libtorch_nccl)
endif()

# Writes the first block of that language in a page of the manual to a file.
function(extract_example page language output)
  set(page "${CMAKE_CURRENT_SOURCE_DIR}/../../docs/${page}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  file(READ "${page}" text)
  string(REGEX MATCH "```${language}\n([^`]+)```" example "${text}")
  file(CONFIGURE OUTPUT ${output} CONTENT "${CMAKE_MATCH_1}")
endfunction()

extract_example(reference/c-api.md c boxes_example.inc)
add_library(boxes_example OBJECT boxes_example.c)
target_include_directories(boxes_example PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(boxes_example PRIVATE Shardkeep::shardkeep)

find_package(GTest REQUIRED)
extract_example(reference/libtorch.md cpp declare_example.inc)
file(GLOB sources CONFIGURE_DEPENDS ../libtorch/*.cpp)
add_executable(libtorch_tests ${sources})
set_target_properties(libtorch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(libtorch_tests
  PRIVATE "${PROJECT_BINARY_DIR}" $<TARGET_PROPERTY:shardkeep_libtorch,SOURCE_DIR>/src)
target_link_libraries(libtorch_tests PRIVATE Shardkeep::libtorch lender_suite GTest::gtest_main)
target_compile_definitions(libtorch_tests PRIVATE SAMPLE_PLUGINS="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}"
  HABITS="${CMAKE_CURRENT_SOURCE_DIR}/../libtorch/habits.txt")

# test_guides.py runs this in place of building the adapter once more.
extract_example(guides/cpp.md cpp guide.cpp)
add_executable(guide "${CMAKE_CURRENT_BINARY_DIR}/guide.cpp")
target_link_libraries(guide PRIVATE Shardkeep::libtorch)
# It is as plain as a first example should be, with an exception that may leave main.
set_target_properties(guide PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
