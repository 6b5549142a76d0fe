include(dependencies.cmake)
include(layers.cmake)

# What the library, the CLI and the unit tests share. All libraries but ZeroMQ are compiled in.
add_library(shardkeep_core STATIC)
# Four translation units, since most of the time goes into the JSON templates.
set_target_properties(shardkeep_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
add_dependencies(shardkeep_core shardkeep_layers)
function(add_to_core unit)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  list(FILTER sources EXCLUDE REGEX _avx2)
  target_sources(shardkeep_core PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${unit})
endfunction()
add_to_core(storage io format snapshot staging reading export retention pretrained)
add_to_core(stores bucket store tier)
add_to_core(requests trainer readiness agent ops keeper)
add_to_core(rest base system device state config strategy training protocol net coordinator gate preemption)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(shardkeep_core PRIVATE base/xxh3_avx2.cpp)
  set_source_files_properties(base/xxh3_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
endif()
if(SHARDKEEP_SANITIZER STREQUAL address)
  target_compile_options(shardkeep_core PRIVATE -fsanitize=fuzzer-no-link)
endif()
target_include_directories(shardkeep_core PUBLIC .)
target_include_directories(shardkeep_core SYSTEM PRIVATE ${Toml_INCLUDE_DIRS} ${XxHash_INCLUDE_DIRS})
target_compile_definitions(shardkeep_core
  PUBLIC SHARDKEEP_VERSION="${PROJECT_VERSION}"
  PRIVATE SHARDKEEP_PLUGIN_DIR="${SHARDKEEP_PLUGIN_DIR}"
  SHARDKEEP_CUDA_MODULE="lib/shardkeep/cuda.so" BOOST_DLL_USE_STD_FS SPDLOG_FMT_EXTERNAL)
# spdlog's own target would link the shared fmt.
target_include_directories(shardkeep_core SYSTEM PRIVATE
  $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(shardkeep_core
  PUBLIC Shardkeep::sdk fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE shardkeep_numbers Boost::headers PkgConfig::ZeroMQ ${CMAKE_DL_LIBS})

set(exports "${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map")
add_library(shardkeep SHARED api/gate_api.cpp api/sharding_api.cpp api/trainer_api.cpp)
target_link_libraries(shardkeep PRIVATE "$<BUILD_INTERFACE:shardkeep_core>" INTERFACE Shardkeep::sdk)
target_link_options(shardkeep PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
# torch and Triton export parts of their own libstdc++, which would be mixed with the system's: a
# directory iterator that one has made crashes when the other frees it.
if(NOT SHARDKEEP_SANITIZER)
  target_link_options(shardkeep PRIVATE -static-libstdc++)
endif()
set_target_properties(shardkeep PROPERTIES UNITY_BUILD ON
  LINK_DEPENDS "${exports}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# check-plugin, which only the CLI has. Its models are tiny, so optimizing it would not pay.
file(GLOB sources CONFIGURE_DEPENDS cli/conformance/*.cpp)
add_library(shardkeep_conformance STATIC ${sources})
set_target_properties(shardkeep_conformance PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(shardkeep_conformance PRIVATE -O0)
target_link_libraries(shardkeep_conformance PRIVATE shardkeep_core ${CMAKE_DL_LIBS})

# The loops of casts and of diff.
add_library(shardkeep_numbers STATIC numbers/cast.cpp numbers/distance.cpp)
set_target_properties(shardkeep_numbers PROPERTIES UNITY_BUILD ON)
target_compile_options(shardkeep_numbers PRIVATE -O3)
target_include_directories(shardkeep_numbers PRIVATE .)
target_link_libraries(shardkeep_numbers PRIVATE Shardkeep::sdk)

# Its time goes into core and those loops, so more optimizing would only slow the build.
file(GLOB sources CONFIGURE_DEPENDS
  cli/*.cpp cli/commands/*.cpp cli/engine_config/*.cpp cli/sources/*.cpp cli/terminal/*.cpp)
add_executable(shardkeep_cli ${sources})
target_compile_options(shardkeep_cli PRIVATE -O1)
target_include_directories(shardkeep_cli SYSTEM PRIVATE ${YAML_INCLUDE_DIR})
target_link_libraries(shardkeep_cli
  PRIVATE shardkeep_conformance shardkeep_numbers shardkeep_core CLI11::CLI11 ${YAML_LIBRARY})
set_target_properties(shardkeep_cli
  PROPERTIES OUTPUT_NAME shardkeep UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cuda_driver)
  add_subdirectory(cuda)
endif()

install(TARGETS shardkeep EXPORT ShardkeepTargets LIBRARY DESTINATION lib)
install(TARGETS shardkeep_cli RUNTIME DESTINATION bin)
