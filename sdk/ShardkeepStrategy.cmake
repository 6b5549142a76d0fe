# shardkeep_add_strategy(<target> <source>...) builds a plugin that exports its entry point alone.
function(shardkeep_add_strategy target)
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE Shardkeep::sdk)
  target_compile_features(${target} PRIVATE $<$<BOOL:${CMAKE_CXX_COMPILER_LOADED}>:cxx_std_20>)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    PREFIX "" LINK_DEPENDS "${exports}" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
endfunction()
