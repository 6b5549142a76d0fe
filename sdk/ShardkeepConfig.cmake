# Gives Shardkeep::shardkeep for trainers, and shardkeep_add_strategy() for plugins. The component
# libtorch adds Shardkeep::libtorch.
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepStrategy.cmake")

if("libtorch" IN_LIST Shardkeep_FIND_COMPONENTS AND NOT TARGET Shardkeep::libtorch)
  add_subdirectory("${CMAKE_CURRENT_LIST_DIR}/../../../share/shardkeep/libtorch"
    "${CMAKE_BINARY_DIR}/shardkeep_libtorch")
endif()
