// The tensors in a forward's arguments and results.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardkeep::detail {

using Tensors = std::vector<at::Tensor*>;

template <typename T>
concept Record = requires(T& value) {
  value.tensors();
};
template <typename T>
concept Tuple = requires {
  std::tuple_size<T>::value;
};
template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
// Not a view such as ArrayRef, whose elements are somebody else's.
template <typename T>
concept Container = requires(T& value) {
  typename T::allocator_type;
  value.begin();
};

template <typename Given, bool kAll>
constexpr bool shows_tensors();

template <typename T, bool kAll, std::size_t... kAt>
constexpr bool items_show_tensors(std::index_sequence<kAt...> /*places*/) {
  return kAll ? (shows_tensors<std::tuple_element_t<kAt, T>, kAll>() && ...)
              : (shows_tensors<std::tuple_element_t<kAt, T>, kAll>() || ...);
}

// Whether `collect` finds all tensors in such a value or, without kAll, may find any.
template <typename Given, bool kAll>
constexpr bool shows_tensors() {
  using T = std::remove_cvref_t<Given>;
  if constexpr (std::is_same_v<T, at::Tensor> || Record<T>) {
    return true;
  } else if constexpr (Tuple<T>) {
    return items_show_tensors<T, kAll>(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (Optional<T> || Container<T>) {
    return shows_tensors<typename T::value_type, kAll>();
  } else {
    return kAll && (std::is_arithmetic_v<T> || std::is_enum_v<T>);
  }
}

template <typename T>
inline constexpr bool kAreMutable = false;
template <typename... Members>
inline constexpr bool kAreMutable<std::tuple<Members&...>> = (!std::is_const_v<Members> && ...);

template <typename T>
void collect(T& value, Tensors& found) {
  if constexpr (std::is_const_v<T> || !shows_tensors<T, false>()) {
    return;
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) found.push_back(&value);
  } else if constexpr (Record<T>) {
    auto members = value.tensors();
    static_assert(kAreMutable<decltype(members)>,
                  "tensors() must not be const, and must return std::tie(...)");
    collect(members, found);
  } else if constexpr (Tuple<T>) {
    std::apply([&](auto&... items) { (collect(items, found), ...); }, value);
  } else if constexpr (Optional<T>) {
    if (value) collect(*value, found);
  } else {
    for (auto& item : value) collect(item, found);
  }
}

}  // namespace shardkeep::detail
