#include "state/field_codec.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <set>
#include <utility>

#include "calls.h"
#include "shardkeep/libtorch/nested.hpp"

namespace shardkeep::detail {
namespace {

using Pair = std::tuple<double, double>;

template <typename T>
Json encode(const T& value, const std::string& name, const TensorSink& sink) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (!value.defined()) return nullptr;
    sink(name, value);
    return {{"$tensor", name}};
  } else if constexpr (std::is_floating_point_v<T>) {
    if (std::isfinite(value)) return value;
    return {{"$float", std::isnan(value) ? "nan" : std::to_string(value)}};
  } else if constexpr (std::is_same_v<T, Pair>) {
    return {{"$tuple", value}};
  } else if constexpr (Optional<T>) {
    return value ? encode(*value, name, sink) : Json();
  } else if constexpr (Container<T> && !std::is_same_v<T, std::string>) {
    Json items = Json::array();
    for (const auto& item : value) {
      items.push_back(encode(item, c10::str(name, "/", items.size()), sink));
    }
    return items;
  } else {
    return value;
  }
}

struct Misfit : std::exception {};

template <typename T>
bool fits(const Json& node) {
  if (!node.is_number() || std::is_same_v<T, bool>) return true;  // get() judges those
  const auto number = node.get<long double>();
  return number == std::trunc(number) && number >= std::numeric_limits<T>::min() &&
         number <= std::numeric_limits<T>::max();
}

// Checks a node now, and gives its value once the tensors have been read.
class Decoder {
 public:
  Decoder(const Offer& offer, Description& destination, const Restoration::Placer& place)
      : offer_(offer), destination_(destination), place_(place) {}

  template <typename T>
  std::function<T()> decode(const Json& node, const T& live) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      return [tensor = decode_tensor(node, live, place_)] { return tensor; };
    } else if constexpr (std::is_same_v<T, Pair>) {
      return
          [both = decode(node, std::vector<double>())] { return Pair(both().at(0), both().at(1)); };
    } else if constexpr (Optional<T>) {
      if (node.is_null()) return [] { return T(); };
      return decode(node, live.value_or(typename T::value_type()));
    } else if constexpr (Container<T> && !std::is_same_v<T, std::string>) {
      return decode_items(node, live);
    } else {
      // Python's optimizers count their steps in a tensor.
      if constexpr (std::is_arithmetic_v<T>) {
        if (node.contains("$tensor")) {
          return [one = decode_tensor(node, {}, nullptr)] {
            return static_cast<T>(one.item().toDouble());
          };
        }
      }
      const Json plain =
          node.contains("$float") ? Json(std::stod(node.at("$float").get<std::string>())) : node;
      if constexpr (std::is_integral_v<T>) {
        if (!fits<T>(plain)) throw Misfit();
      }
      return [value = plain.get<T>()] { return value; };
    }
  }

 private:
  at::Tensor decode_tensor(const Json& node, const at::Tensor& live,
                           const Restoration::Placer& place) {
    if (node.is_null()) return {};
    if (node.is_number()) return at::scalar_tensor(node.get<double>());
    const auto name = node.at("$tensor").get<std::string>();
    const Stored& stored = offer_.tensor(name);
    // Fields may start out as one tensor, and have parted by the save.
    const bool is_free = !live.defined() || filled_.insert(live.const_data_ptr()).second;
    const Piece piece =
        place ? place(stored, live)
              : Piece{is_free && stored.fits(live) ? live : stored.allocate(live), std::nullopt};
    destination_.add(name, piece, SK_SPREAD_REPLICATED);
    return piece.local;
  }

  template <typename T>
  std::function<T()> decode_items(const Json& node, const T& live) {
    using Item = typename T::value_type;
    const char* tag = node.contains("$tuple") ? "$tuple" : "$deque";
    std::vector<std::function<Item()>> items;
    for (const Json& item : (node.contains(tag) ? node.at(tag) : node).get<Json::array_t>()) {
      items.push_back(decode(item, items.size() < live.size() ? live[items.size()] : Item()));
    }
    return [items] {
      T values;
      std::transform(items.begin(), items.end(), std::back_inserter(values),
                     [](const auto& item) { return item(); });
      return values;
    };
  }

  const Offer& offer_;
  Description& destination_;
  const Restoration::Placer& place_;
  std::set<const void*> filled_;
};

}  // namespace

Json encode_fields(const Fields& fields, const std::string& name, const TensorSink& sink) {
  Json node = Json::object();
  for (const auto& [key, field] : fields) {
    if (key.starts_with('$'))
      throw Error(c10::str(name, " has a field that starts with '$': ", key));
    const std::string path = c10::str(name, "/", key);
    node[key] = std::visit([&](const auto* one) { return encode(*one, path, sink); }, field);
  }
  return node;
}

void Restoration::restore(const Fields& fields, const Json& stored, const std::string& name,
                          const Offer& offer, const Placer& place) {
  Decoder decoder(offer, destination, place);
  for (const auto& [key, field] : fields) {
    if (!stored.contains(key)) continue;
    const Json& node = stored.at(key);
    const auto prepare = [&](auto* one) {
      then([one, value = decoder.decode(node, *one)] { *one = value(); });
    };
    const auto misfit = [&, &key = key] {
      return Error(c10::str(name, "/", key, " is ", node.dump().substr(0, 200),
                            " in the checkpoint, which does not fit the type of that field"),
                   SK_ERROR_MISMATCH);
    };
    try {
      std::visit(prepare, field);
    } catch (const Json::exception&) {
      throw misfit();
    } catch (const Misfit&) {
      throw misfit();
    }
  }
}

void Restoration::finish() const {
  for (const auto& step : steps_) step();
}

}  // namespace shardkeep::detail
