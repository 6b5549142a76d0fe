# Gives Shardkeep::shardkeep for trainers, and shardkeep_add_strategy() for plugins. The components
# libtorch and nccl add Shardkeep::libtorch and Shardkeep::nccl.
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/ShardkeepStrategy.cmake")

foreach(component IN LISTS Shardkeep_FIND_COMPONENTS)
  if(NOT component MATCHES "^(libtorch|nccl)$" AND Shardkeep_FIND_REQUIRED_${component})
    set(Shardkeep_FOUND FALSE)
    set(Shardkeep_NOT_FOUND_MESSAGE "Its components are libtorch and nccl, not ${component}.")
    return()
  endif()
endforeach()

foreach(component libtorch nccl)
  if(component IN_LIST Shardkeep_FIND_COMPONENTS AND NOT TARGET Shardkeep::${component})
    add_subdirectory("${CMAKE_CURRENT_LIST_DIR}/../../../share/shardkeep/${component}"
      "${CMAKE_BINARY_DIR}/shardkeep_${component}")
  endif()
endforeach()
