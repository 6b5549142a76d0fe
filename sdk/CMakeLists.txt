add_library(shardkeep_sdk INTERFACE)
add_library(Shardkeep::sdk ALIAS shardkeep_sdk)
target_include_directories(shardkeep_sdk INTERFACE include)
install(DIRECTORY include/ DESTINATION include)

# shardkeep_add_strategy(<target> <source>...) builds a plugin that exports its entry point alone.
function(shardkeep_add_strategy target)
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE Shardkeep::sdk)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    PREFIX "" LINK_DEPENDS "${exports}" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
endfunction()
