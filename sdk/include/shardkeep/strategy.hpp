// Writes a plugin's C table from a C++ class:
//
//   struct Mine {
//     static constexpr const char* kName = "mine";
//     static constexpr const char* kSummary = "one line";
//     static constexpr std::array kDistributedTypes{"ddp"};
//     explicit Mine(shardkeep::Options& options);  // may be left out
//     std::vector<shardkeep::Piece> plan_save(const shardkeep::Holdings&) const;
//     std::vector<shardkeep::Piece> plan_load(const shardkeep::Holdings&) const;
//     std::uint32_t after_load(const sk_loaded&);
//     // To shard training too. The result may be any class with FlatSharding's hooks.
//     shardkeep::FlatSharding train(const sk_model_setup&) const;
//   };
//   const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
//     return shardkeep::Plugin<Mine>::table(host);
//   }
//
// An exception from any of these becomes an error with its message.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/flat_sharding.hpp"
#include "shardkeep/planning.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

// [strategy.options], borrowed for a strategy's constructor. One that it does not ask for is an
// error.
class Options {
 public:
  explicit Options(const sk_strategy_setup& setup)
      : unread_(read_sized_array(setup.options, setup.option_count)) {}

  std::optional<sk_option> take(std::string_view key) {
    known_ += (known_.empty() ? "" : ", ") + std::string(key);
    const auto found = std::find_if(unread_.begin(), unread_.end(),
                                    [&](const sk_option& option) { return option.key == key; });
    if (found == unread_.end()) return std::nullopt;
    const sk_option option = *found;
    unread_.erase(found);
    return option;
  }

  std::optional<std::int64_t> take_integer(std::string_view key, std::int64_t least,
                                           std::int64_t most) {
    const std::optional<sk_option> option = take(key);
    if (!option) return std::nullopt;
    if (option->type != SK_OPTION_INTEGER || option->integer < least || option->integer > most) {
      throw std::invalid_argument("option '" + std::string(key) + "' must be a whole number from " +
                                  std::to_string(least) + " to " + std::to_string(most));
    }
    return option->integer;
  }

 private:
  template <typename Strategy>
  friend class Plugin;

  void refuse_unread() const {
    if (unread_.empty()) return;
    throw std::invalid_argument("unknown option '" + std::string(unread_.front().key) +
                                "'; it takes " + (known_.empty() ? "none" : known_));
  }

  std::vector<sk_option> unread_;
  std::string known_;
};

template <typename Strategy>
class Plugin {
 public:
  static const sk_plugin* table(const sk_host* host) {
    host_ = read_sized(host);
    static const auto kTypes = [] {
      std::array<const char*, Strategy::kDistributedTypes.size() + 1> types{};
      std::copy(Strategy::kDistributedTypes.begin(), Strategy::kDistributedTypes.end(),
                types.begin());
      return types;
    }();
    static const sk_plugin kTable = [] {
      auto plugin = make_sized<sk_plugin>();
      plugin.abi_minor = SK_ABI_MINOR;
      plugin.name = Strategy::kName;
      plugin.summary = Strategy::kSummary;
      plugin.distributed_types = kTypes.data();
      plugin.create = create;
      plugin.destroy = destroy;
      plugin.plan_save = plan_save;
      plugin.plan_load = plan_load;
      plugin.after_load = after_load;
      if constexpr (requires(const Strategy& self, const sk_model_setup& setup) {
                      self.train(setup);
                    }) {
        add_step_hooks<decltype(std::declval<Strategy>().train({}))>(plugin);
      }
      return plugin;
    }();
    return &kTable;
  }

 private:
  template <typename Action>
  static sk_error* guard(std::uint32_t code, const Action& action) noexcept {
    try {
      action();
      return nullptr;
    } catch (const LenderFailure& failure) {
      return failure.error;
    } catch (const std::exception& error) {
      return host_.create_error(code, error.what());
    } catch (...) {
      return host_.create_error(code, "an exception that is no std::exception");
    }
  }

  template <typename Training, auto kHook>
  static sk_error* step_hook(sk_training* self, const sk_event* event) {
    return guard(SK_ERROR_PLUGIN,
                 [&] { (reinterpret_cast<Training*>(self)->*kHook)(read_sized(event)); });
  }

  template <typename Training>
  static void add_step_hooks(sk_plugin& plugin) {
    plugin.begin_training = [](const sk_strategy* self, const sk_model_setup* setup,
                               sk_training** result) {
      return guard(SK_ERROR_PLUGIN, [&] {
        const auto& strategy = *reinterpret_cast<const Strategy*>(self);
        *result = reinterpret_cast<sk_training*>(new Training(strategy.train(read_sized(setup))));
      });
    };
    plugin.end_training = [](sk_training* self) { delete reinterpret_cast<Training*>(self); };
    plugin.lay_out = [](sk_training* self, const sk_unit* unit, sk_layout* layout) {
      return guard(SK_ERROR_PLUGIN, [&] {
        write_sized(reinterpret_cast<Training*>(self)->lay_out(read_sized(unit)), layout);
      });
    };
    plugin.before_forward = step_hook<Training, &Training::before_forward>;
    plugin.after_forward = step_hook<Training, &Training::after_forward>;
    plugin.before_backward = step_hook<Training, &Training::before_backward>;
    plugin.after_backward = step_hook<Training, &Training::after_backward>;
    plugin.after_pass = step_hook<Training, &Training::after_pass>;
    plugin.after_step = step_hook<Training, &Training::after_step>;
    if constexpr (requires { &Training::before_step; }) {
      plugin.before_step = step_hook<Training, &Training::before_step>;
    }
  }

  static void add(sk_plan* plan, const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) {
      host_.add_piece(plan, piece.tensor, piece.box.offsets.data(), piece.box.sizes.data());
    }
  }

  static sk_error* create(const sk_strategy_setup* setup, sk_strategy** result) {
    return guard(SK_ERROR_CONFIG, [&] {
      Options options(read_sized(setup));
      std::unique_ptr<Strategy> strategy;
      if constexpr (std::is_constructible_v<Strategy, Options&>) {
        strategy = std::make_unique<Strategy>(options);
      } else {
        strategy = std::make_unique<Strategy>();
      }
      options.refuse_unread();
      *result = reinterpret_cast<sk_strategy*>(strategy.release());
    });
  }

  static void destroy(sk_strategy* self) { delete reinterpret_cast<Strategy*>(self); }

  static sk_error* plan_save(const sk_strategy* self, const sk_holdings* holdings, sk_plan* plan) {
    return guard(SK_ERROR_PLUGIN, [&] {
      add(plan, reinterpret_cast<const Strategy*>(self)->plan_save(Holdings::from_abi(holdings)));
    });
  }

  static sk_error* plan_load(const sk_strategy* self, const sk_holdings* holdings, sk_plan* plan) {
    return guard(SK_ERROR_PLUGIN, [&] {
      add(plan, reinterpret_cast<const Strategy*>(self)->plan_load(Holdings::from_abi(holdings)));
    });
  }

  static sk_error* after_load(sk_strategy* self, const sk_loaded* loaded, std::uint32_t* repairs) {
    return guard(SK_ERROR_PLUGIN, [&] {
      *repairs = reinterpret_cast<Strategy*>(self)->after_load(read_sized(loaded));
    });
  }

  static inline sk_host host_{};
};

}  // namespace shardkeep
