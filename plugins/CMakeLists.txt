foreach(strategy ddp zero shard_grad_op full_shard)
  shardkeep_add_strategy(${strategy} ${strategy}/${strategy}.cpp)
  set_target_properties(${strategy} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${SHARDKEEP_PLUGIN_DIR}")
  install(TARGETS ${strategy} DESTINATION ${SHARDKEEP_PLUGIN_DIR})
endforeach()
