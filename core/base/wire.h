// The bytes in which values travel between the ranks of a job. Both ends know the types, so only
// values and lengths are sent. Rank 0 decodes a report of each rank in each round, and a tree of
// JSON in between would take most of its time.
#pragma once

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "base/error.h"
#include "base/fields.h"

namespace shardkeep {

// Specialize it with `to` and `from` for a type that travels as another.
template <typename Value>
struct WireForm;

template <>
struct WireForm<std::filesystem::path> {
  static const std::string& to(const std::filesystem::path& path) { return path.native(); }
  static std::filesystem::path from(std::string text) { return text; }
};

template <typename Value, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

class WireWriter {
 public:
  template <typename Value>
  void put(const Value& value) {
    if constexpr (requires { WireForm<Value>::to(value); }) {
      put(WireForm<Value>::to(value));
    } else if constexpr (requires { Value::fields_of(value); }) {
      put(Value::fields_of(value));
    } else if constexpr (std::is_enum_v<Value>) {
      put(static_cast<std::underlying_type_t<Value>>(value));
    } else if constexpr (std::is_floating_point_v<Value>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_signed_v<Value>) {
      put_number(static_cast<std::uint64_t>(value) << 1 ^ (value < 0 ? UINT64_MAX : 0));
    } else if constexpr (std::is_unsigned_v<Value>) {
      put_number(value);
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      put_number(value.size());
      bytes_ += value;
    } else if constexpr (kIsA<Value, std::optional>) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (kIsA<Value, std::variant>) {
      put_number(value.index());
      std::visit([&](const auto& held) { put(held); }, value);
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      std::apply([&](const auto&... members) { (put(members), ...); }, value);
    } else if constexpr (std::ranges::range<Value>) {
      put_number(value.size());
      for (const typename Value::value_type& item : value) put(item);
    } else {
      static_assert(std::is_empty_v<Value>, "give it SHARDKEEP_FIELDS or a WireForm");
    }
  }

  std::string take() { return std::move(bytes_); }

 private:
  // Seven bits to a byte, the lowest first.
  void put_number(std::uint64_t number) {
    for (; number >= 0x80; number >>= 7) bytes_ += static_cast<char>(number | 0x80);
    bytes_ += static_cast<char>(number);
  }

  std::string bytes_;
};

// Throws on bytes that are no such value. It allocates for what it has read, and never for a length
// that is only claimed.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  // Into one that is as it was made.
  template <typename Value>
  void get(Value& value) {
    if constexpr (requires { WireForm<Value>::to(value); }) {
      value = WireForm<Value>::from(next<std::decay_t<decltype(WireForm<Value>::to(value))>>());
    } else if constexpr (requires { Value::fields_of(value); }) {
      auto fields = Value::fields_of(value);
      get(fields);
    } else if constexpr (std::is_enum_v<Value>) {
      value = static_cast<Value>(next<std::underlying_type_t<Value>>());
    } else if constexpr (std::is_floating_point_v<Value>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else if constexpr (std::is_integral_v<Value>) {
      const std::uint64_t number = take_number();
      const std::uint64_t bits = std::is_signed_v<Value> ? number >> 1 ^ -(number & 1) : number;
      value = static_cast<Value>(bits);
      require(static_cast<std::uint64_t>(value) == bits);
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      value = take(take_number());
    } else if constexpr (kIsA<Value, std::optional>) {
      if (next<bool>()) value = next<typename Value::value_type>();
    } else if constexpr (kIsA<Value, std::variant>) {
      get_alternative(take_number(), value);
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      std::apply([&](auto&... members) { (get(members), ...); }, value);
    } else if constexpr (std::ranges::range<Value>) {
      get_items(value);
    }
  }

  template <typename Value>
  Value next() {
    Value value{};
    get(value);
    return value;
  }

  bool is_at_end() const { return rest_.empty(); }

  static void require(bool is_sound) {
    if (!is_sound) throw Error(SK_ERROR_DAMAGED, "its bytes are not those of a message");
  }

 private:
  template <typename... Kinds>
  void get_alternative(std::uint64_t position, std::variant<Kinds...>& value) {
    require(position < sizeof...(Kinds));
    ((position-- == 0 ? void(value = next<Kinds>()) : void()), ...);
  }

  template <typename Items>
  void get_items(Items& items) {
    std::uint64_t count = take_number();
    require(count <= rest_.size());
    for (items.clear(); count > 0; --count) {
      if constexpr (requires { typename Items::mapped_type; }) {
        items.insert(items.end(),
                     next<std::pair<typename Items::key_type, typename Items::mapped_type>>());
      } else {
        items.insert(items.end(), next<typename Items::value_type>());
      }
    }
  }

  std::string_view take(std::uint64_t bytes) {
    require(bytes <= rest_.size());
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  std::uint64_t take_number() {
    std::uint64_t number = 0;
    for (int shift = 0;; shift += 7) {
      require(shift < 64);
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      number |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return number;
    }
  }

  std::string_view rest_;
};

std::string to_wire(const auto& value) {
  WireWriter writer;
  writer.put(value);
  return writer.take();
}

template <typename Value>
Value from_wire(std::string_view bytes) {
  WireReader reader(bytes);
  auto value = reader.next<Value>();
  WireReader::require(reader.is_at_end());
  return value;
}

}  // namespace shardkeep
