# Shardkeep::libtorch. It is installed as source, since it must be built against the very libtorch
# that the trainer links. Put that, or Python's torch directory, in CMAKE_PREFIX_PATH.

# Not find_package(Torch), which demands nvcc of a CUDA build even for the CPU.
find_library(SHARDKEEP_TORCH_LIBRARY torch_cpu REQUIRED)
cmake_path(GET SHARDKEEP_TORCH_LIBRARY PARENT_PATH torch_libraries)
cmake_path(REPLACE_FILENAME torch_libraries include OUTPUT_VARIABLE torch_headers)
# libtorch has Gloo's code but not its headers, which its own need.
find_path(SHARDKEEP_GLOO_HEADERS gloo/context.h REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(shardkeep_libtorch STATIC EXCLUDE_FROM_ALL ${sources})
add_library(Shardkeep::libtorch ALIAS shardkeep_libtorch)
# Most of the time goes into torch's headers.
set_target_properties(shardkeep_libtorch PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 POSITION_INDEPENDENT_CODE ON)
target_compile_features(shardkeep_libtorch PUBLIC cxx_std_20)
target_compile_definitions(shardkeep_libtorch PRIVATE USE_C10D_GLOO)
target_include_directories(shardkeep_libtorch PUBLIC include PRIVATE src)
target_include_directories(shardkeep_libtorch SYSTEM
  PUBLIC "${torch_headers}" "${torch_headers}/torch/csrc/api/include"
  PRIVATE "${SHARDKEEP_GLOO_HEADERS}")
target_link_libraries(shardkeep_libtorch
  PUBLIC Shardkeep::shardkeep "${SHARDKEEP_TORCH_LIBRARY}" "${torch_libraries}/libc10.so"
  PRIVATE nlohmann_json::nlohmann_json)

# Shardkeep::libtorch_nccl, if that libtorch has CUDA. torch's structs hold NCCL's by value, so the
# header must be of the NCCL that torch was built with, which pip puts beside it.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND AND EXISTS "${torch_libraries}/libtorch_cuda.so")
  find_path(SHARDKEEP_TORCH_NCCL_HEADERS nccl.h
    HINTS "${torch_libraries}/../../nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(SHARDKEEP_TORCH_NCCL_HEADERS)
  add_library(shardkeep_libtorch_nccl STATIC EXCLUDE_FROM_ALL nccl/nccl_groups.cpp)
  add_library(Shardkeep::libtorch_nccl ALIAS shardkeep_libtorch_nccl)
  set_target_properties(shardkeep_libtorch_nccl PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(shardkeep_libtorch_nccl PRIVATE USE_C10D_NCCL)
  target_include_directories(shardkeep_libtorch_nccl SYSTEM
    PRIVATE "${SHARDKEEP_TORCH_NCCL_HEADERS}" ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(shardkeep_libtorch_nccl PUBLIC Shardkeep::libtorch
    "${torch_libraries}/libtorch_cuda.so" "${torch_libraries}/libc10_cuda.so")
endif()
