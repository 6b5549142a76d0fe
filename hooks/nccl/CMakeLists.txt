# Shardkeep::nccl. It is installed as source, since it must be built against the very NCCL that made
# the trainer's communicator. The project must have the language CUDA.
find_package(CUDAToolkit REQUIRED)
find_path(SHARDKEEP_NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_library(SHARDKEEP_NCCL_LIBRARY nccl HINTS "${CUDAToolkit_LIBRARY_DIR}" REQUIRED)
enable_language(CXX)

add_library(shardkeep_nccl STATIC EXCLUDE_FROM_ALL
  src/elementwise.cu src/gates.cpp src/lender.cpp src/nccl.cpp)
add_library(Shardkeep::nccl ALIAS shardkeep_nccl)
set_target_properties(shardkeep_nccl PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_STANDARD 20)
target_include_directories(shardkeep_nccl PUBLIC include)
target_include_directories(shardkeep_nccl SYSTEM PUBLIC "${SHARDKEEP_NCCL_HEADERS}")
target_link_libraries(shardkeep_nccl
  PUBLIC Shardkeep::shardkeep CUDA::cudart_static "${SHARDKEEP_NCCL_LIBRARY}")
