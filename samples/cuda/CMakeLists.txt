# Builds against an installed Shardkeep, the CUDA toolkit and NCCL:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<the installed tree> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(FitWaves LANGUAGES C CXX CUDA)

find_package(Shardkeep REQUIRED COMPONENTS nccl)
add_executable(fit_waves fit_waves.c kernels.cu)
target_link_libraries(fit_waves PRIVATE Shardkeep::nccl)
