# The Python adapter's one native part. It uses the headers of neither Python nor torch.
add_library(shardkeep_hook_filter MODULE hook_filter.cpp)
target_link_libraries(shardkeep_hook_filter PRIVATE Shardkeep::sdk)
set_target_properties(shardkeep_hook_filter PROPERTIES PREFIX "" OUTPUT_NAME hook_filter
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/shardkeep")
install(TARGETS shardkeep_hook_filter LIBRARY DESTINATION lib/shardkeep)
