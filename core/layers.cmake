# Core's folders, from the bottom up. Each may include the folders that it names, and whatever those
# may. Its target checks that, and all that is built from core depends on those targets.
#
# A library for each folder would do the same, but would compile the JSON templates once for each.
add_custom_target(shardkeep_layers)

function(layer folder)
  set(allowed ${folder} shardkeep)
  foreach(used ${ARGN})
    string(MAKE_C_IDENTIFIER "layer_${used}" target)
    get_target_property(more ${target} ALLOWED)
    list(APPEND allowed ${more})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  string(MAKE_C_IDENTIFIER "layer_${folder}" target)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.h ${folder}/*.cpp ${folder}/*.cu)
  add_custom_command(OUTPUT ${target}.checked VERBATIM COMMENT "Checking what core/${folder} includes"
    COMMAND ${CMAKE_COMMAND} "-DALLOWED=${allowed}" "-DFILES=${files}"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/check_includes.cmake"
    COMMAND ${CMAKE_COMMAND} -E touch ${target}.checked
    DEPENDS ${files} check_includes.cmake)
  add_custom_target(${target} DEPENDS ${target}.checked)
  set_target_properties(${target} PROPERTIES ALLOWED "${allowed}")
  add_dependencies(shardkeep_layers ${target})
endfunction()

layer(base)
layer(system base)
layer(io system)
layer(device system)
layer(cuda device)
layer(state device)

layer(format io state)
layer(bucket format)
layer(store bucket)
layer(staging store)
layer(store/posix staging)
layer(store/bucket store/posix)
layer(store/any store/bucket)
layer(snapshot store)
layer(reading store)
layer(export staging)
layer(retention reading)
layer(numbers)
layer(pretrained export numbers reading)

layer(config retention)
layer(strategy config)
layer(training strategy)

layer(protocol io)
layer(net protocol)
layer(coordinator net)
layer(gate protocol state)
layer(preemption system)

layer(trainer gate)
layer(readiness config preemption trainer)
layer(agent net readiness)

layer(ops/plans strategy trainer)
layer(tier store/posix)
layer(ops/job tier agent coordinator ops/plans snapshot)
layer(ops/rounds agent ops/plans)
layer(ops/save export ops/job ops/rounds)
layer(ops/load pretrained ops/job ops/rounds)
layer(ops/gather export ops/job ops/rounds)

layer(keeper ops/gather ops/load ops/save training)
layer(api keeper store/any)

layer(cli/terminal store/any)
layer(cli/sources cli/terminal pretrained snapshot)
layer(cli/engine_config config)
layer(cli/conformance numbers ops/plans store/any training)
layer(cli/commands cli/conformance cli/engine_config cli/sources preemption protocol)
layer(cli cli/commands)
