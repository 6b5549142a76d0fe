add_library(shardkeep_sdk INTERFACE)
add_library(Shardkeep::sdk ALIAS shardkeep_sdk)
set_target_properties(shardkeep_sdk PROPERTIES EXPORT_NAME sdk)
target_include_directories(shardkeep_sdk INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
include(ShardkeepStrategy.cmake)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(ShardkeepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY include/ DESTINATION include)
install(DIRECTORY template store_template DESTINATION share/shardkeep)
install(TARGETS shardkeep_sdk EXPORT ShardkeepTargets)
install(EXPORT ShardkeepTargets NAMESPACE Shardkeep:: DESTINATION lib/cmake/Shardkeep)
install(FILES ShardkeepConfig.cmake ShardkeepStrategy.cmake plugin.map store.map
  "${CMAKE_CURRENT_BINARY_DIR}/ShardkeepConfigVersion.cmake" DESTINATION lib/cmake/Shardkeep)
