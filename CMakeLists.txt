cmake_minimum_required(VERSION 3.22)
project(Shardkeep VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDKEEP_BUILD_TESTS "Build the tests" OFF)
set(SHARDKEEP_SANITIZER "" CACHE STRING "With Clang: address (with UBSan and the fuzzers) or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

if(SHARDKEEP_SANITIZER)
  set(checks ${SHARDKEEP_SANITIZER})
  if(SHARDKEEP_SANITIZER STREQUAL address)
    set(checks address,undefined)
  endif()
  add_compile_options(-fsanitize=${checks} -fno-sanitize-recover=all -gline-tables-only)
  add_link_options(-fsanitize=${checks})
  # The sanitizer's runtime is in the program. This comes after the libraries' --no-undefined.
  link_libraries(-Wl,-z,undefs)
endif()

# The build tree has the installed layout, since core finds its plugins from its own place.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(SHARDKEEP_PLUGIN_DIR lib/shardkeep/plugins)

# What is installed, without the tests.
add_custom_target(shardkeep_product)

add_subdirectory(sdk)
add_subdirectory(core)
add_subdirectory(plugins)
add_subdirectory(hooks/python/native)
install(DIRECTORY hooks/libtorch hooks/nccl samples/diloco DESTINATION share/shardkeep)
install(FILES LICENSE NOTICE DESTINATION share/doc/shardkeep)

add_dependencies(shardkeep_product shardkeep shardkeep_cli shardkeep_python
  ddp zero shard_grad_op full_shard)

if(SHARDKEEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
