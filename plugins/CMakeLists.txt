foreach(strategy ddp zero shard_grad_op full_shard)
  shardkeep_add_strategy(${strategy} ${strategy}/${strategy}.cpp)
  set_target_properties(${strategy} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${SHARDKEEP_PLUGIN_DIR}")
  install(TARGETS ${strategy} DESTINATION ${SHARDKEEP_PLUGIN_DIR})
endforeach()

# tools/build-aws-crt makes that library.
find_package(aws-c-s3 QUIET)
if(aws-c-s3_FOUND)
  find_package(Boost REQUIRED)
  shardkeep_add_store(s3 s3/settings.cpp s3/credentials.cpp s3/client.cpp s3/s3.cpp)
  target_link_libraries(s3 PRIVATE AWS::aws-c-s3 Boost::headers)
  set_target_properties(s3 PROPERTIES UNITY_BUILD ON
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${SHARDKEEP_PLUGIN_DIR}")
  install(TARGETS s3 DESTINATION ${SHARDKEEP_PLUGIN_DIR})
  add_dependencies(shardkeep_product s3)
else()
  message(STATUS "aws-c-s3 was not found, so there will be no store for s3://")
endif()
