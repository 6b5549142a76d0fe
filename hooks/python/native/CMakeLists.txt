# What the Python adapter cannot do, or afford, in Python. It uses the headers of neither Python nor torch.
add_library(shardkeep_python MODULE crossings.cpp guards.cpp hook_filter.cpp words.cpp)
target_link_libraries(shardkeep_python PRIVATE Shardkeep::sdk)
set_target_properties(shardkeep_python PROPERTIES PREFIX "" OUTPUT_NAME python UNITY_BUILD ON
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/shardkeep")
install(TARGETS shardkeep_python LIBRARY DESTINATION lib/shardkeep)
