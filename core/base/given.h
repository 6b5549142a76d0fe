// Reading the sized structs that a trainer or a plugin gives to core.
#pragma once

#include <cstddef>

#include "base/error.h"
#include "shardkeep/abi.hpp"
#include "shardkeep/plugin.h"
#include "shardkeep/sharding.h"
#include "shardkeep/store.h"

namespace shardkeep {

// A struct may end early, but not before the last field that it is of no use without.
template <typename T>
struct Least;

#define SHARDKEEP_LEAST(Type, field)                                                     \
  template <>                                                                            \
  struct Least<Type> {                                                                   \
    static constexpr const char* kName = #Type;                                          \
    static constexpr std::size_t kBytes = offsetof(Type, field) + sizeof(std::uint64_t); \
  }

SHARDKEEP_LEAST(sk_config, path);
SHARDKEEP_LEAST(sk_trainer, describe);
SHARDKEEP_LEAST(sk_receiver, prepare);
SHARDKEEP_LEAST(sk_selection, object);
SHARDKEEP_LEAST(sk_save_options, path);
SHARDKEEP_LEAST(sk_object, name);
SHARDKEEP_LEAST(sk_tensor, data);
SHARDKEEP_LEAST(sk_value, json);
SHARDKEEP_LEAST(sk_model, parameter_count);
SHARDKEEP_LEAST(sk_module, parent);
SHARDKEEP_LEAST(sk_parameter, module);
SHARDKEEP_LEAST(sk_activity, of_unit);
SHARDKEEP_LEAST(sk_lender, allocate);
SHARDKEEP_LEAST(sk_own_state, dtype);
SHARDKEEP_LEAST(sk_plugin, plan_load);
SHARDKEEP_LEAST(sk_store, end_upload);
SHARDKEEP_LEAST(sk_entry, version);

#undef SHARDKEEP_LEAST

template <typename T>
void check_size(const T& given) {
  if (given.struct_size >= Least<T>::kBytes) return;
  throw Error(SK_ERROR_CALL,
              "an {0} has a struct_size of {1}, which is too small; set it to sizeof({0})",
              Least<T>::kName, given.struct_size);
}

// As read_sized, but throws an Error with SK_ERROR_CALL for one that is too small.
template <typename T>
T read_given(const T* source) {
  check_size(*source);
  return read_sized(source);
}

template <typename T>
std::vector<T> read_given_array(const T* first, std::uint64_t count) {
  if (count > 0) check_size(*first);  // which gives the stride
  std::vector<T> values = read_sized_array(first, count);
  for (const T& value : values) check_size(value);
  return values;
}

}  // namespace shardkeep
