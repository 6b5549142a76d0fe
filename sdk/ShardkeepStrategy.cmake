# shardkeep_add_strategy(<target> <source>...) builds a plugin that exports its entry point alone.
function(shardkeep_add_strategy target)
  _shardkeep_add_plugin(${target} plugin.map ${ARGN})
endfunction()

# shardkeep_add_store(<target> <source>...) does the same for a store.
function(shardkeep_add_store target)
  _shardkeep_add_plugin(${target} store.map ${ARGN})
endfunction()

function(_shardkeep_add_plugin target map)
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${map}")
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE Shardkeep::sdk)
  target_compile_features(${target} PRIVATE $<$<BOOL:${CMAKE_CXX_COMPILER_LOADED}>:cxx_std_20>)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    PREFIX "" LINK_DEPENDS "${exports}" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
endfunction()
