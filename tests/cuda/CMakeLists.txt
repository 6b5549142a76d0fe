# A stand-in for the CUDA driver, against which tests/python/support/stand_in.py loads the real module.
add_library(cuda_stand_in SHARED driver_calls.cpp gpu.cpp trainer_calls.cpp)
target_include_directories(cuda_stand_in PRIVATE ../../core)
target_include_directories(cuda_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand_in")
