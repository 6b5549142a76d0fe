# Gives Shardkeep::shardkeep for trainers, and shardkeep_add_strategy() for plugins.
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepStrategy.cmake")
