# The module that core loads for the first tensor on a GPU.

# The kernel goes in as PTX of an old version, which any driver since CUDA 10 can compile. ptxas
# checks that it needs nothing newer.
set(ptx "${CMAKE_CURRENT_BINARY_DIR}/sample.ptx")
set(header "${CMAKE_CURRENT_BINARY_DIR}/sample_ptx.h")
execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE text
  COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -ptx -arch=compute_75 -I .. sample.cu -o -
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
string(REGEX REPLACE "\n\\.version [0-9.]+" "\n.version 6.3" text "${text}")
file(WRITE "${ptx}" "${text}")
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND "${CUDAToolkit_BIN_DIR}/ptxas" -arch=sm_75 "${ptx}" -o "${ptx}.cubin")
file(CONFIGURE OUTPUT "${header}" CONTENT "constexpr char kSamplePtx[] = R\"ptx(@text@)ptx\";\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  sample.cu sample_arguments.h sample_span.h ../device/driver.h)

add_library(shardkeep_cuda MODULE cuda_driver.cpp)
target_include_directories(shardkeep_cuda PRIVATE .. "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(shardkeep_cuda PRIVATE CUDA::cuda_driver)
target_link_options(shardkeep_cuda PRIVATE LINKER:--no-undefined)
# A run path to the toolkit would find its stub of the driver.
set_target_properties(shardkeep_cuda PROPERTIES PREFIX "" OUTPUT_NAME cuda SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/shardkeep")
install(TARGETS shardkeep_cuda LIBRARY DESTINATION lib/shardkeep)
add_dependencies(shardkeep shardkeep_cuda)
