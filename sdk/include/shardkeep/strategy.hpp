// Writes a plugin's C table from a C++ class. All but the first two members may be left out:
//
//   struct Mine {
//     static constexpr const char* kName = "mine";
//     static constexpr const char* kSummary = "one line";
//     static constexpr std::array kDistributedTypes{"ddp"};  // of other engines, to save for
//     explicit Mine(shardkeep::Options& options);
//     // By default share_of_replicas, everything_held, and no repairs.
//     std::vector<shardkeep::Piece> plan_save(const shardkeep::Holdings&) const;
//     std::vector<shardkeep::Piece> plan_load(const shardkeep::Holdings&) const;
//     std::uint32_t after_load(const sk_loaded&);
//     // To shard training. The result has `lay_out` and any of the step hooks, as FlatSharding
//     // does, or is a std::unique_ptr to such a class. Its `list_state()` gives a reference to a
//     // std::vector<sk_own_state>.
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
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/flat_sharding.hpp"
#include "shardkeep/lender.hpp"
#include "shardkeep/options.hpp"
#include "shardkeep/planning.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

template <typename Strategy>
class Plugin {
 public:
  static const sk_plugin* table(const sk_host* host) {
    host_ = read_sized(host);
    static const auto kTypes = [] {
      if constexpr (requires { Strategy::kDistributedTypes; }) {
        std::array<const char*, Strategy::kDistributedTypes.size() + 1> types{};
        std::copy(Strategy::kDistributedTypes.begin(), Strategy::kDistributedTypes.end(),
                  types.begin());
        return types;
      } else {
        return std::array<const char*, 1>{};
      }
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
      if constexpr (requires(Strategy & self, sk_loaded loaded) { self.after_load(loaded); }) {
        plugin.after_load = after_load;
      }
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

  template <typename Result>
  static auto& training_in(Result& result) {
    if constexpr (requires { typename Result::element_type; }) {
      return *result;
    } else {
      return result;
    }
  }

  template <typename Result, typename Action>
  static sk_error* with_training(sk_training* self, const Action& action) {
    return guard(SK_ERROR_PLUGIN, [&] { action(training_in(*reinterpret_cast<Result*>(self))); });
  }

  template <typename Result, auto kHook>
  static sk_error* step_hook(sk_training* self, const sk_event* event) {
    return with_training<Result>(self, [&](auto& one) { (one.*kHook)(read_sized(event)); });
  }

  template <typename Result>
  static void add_step_hooks(sk_plugin& plugin) {
    using Training = std::remove_reference_t<decltype(training_in(std::declval<Result&>()))>;
    plugin.begin_training = [](const sk_strategy* self, const sk_model_setup* setup,
                               sk_training** result) {
      return guard(SK_ERROR_PLUGIN, [&] {
        const auto& strategy = *reinterpret_cast<const Strategy*>(self);
        *result = reinterpret_cast<sk_training*>(new Result(strategy.train(read_sized(setup))));
      });
    };
    plugin.end_training = [](sk_training* self) { delete reinterpret_cast<Result*>(self); };
    plugin.lay_out = [](sk_training* self, const sk_unit* unit, sk_layout* layout) {
      return with_training<Result>(
          self, [&](Training& one) { write_sized(one.lay_out(read_sized(unit)), layout); });
    };
    if constexpr (requires { &Training::list_state; }) {
      plugin.list_state = [](sk_training* self, const sk_own_state** first, std::uint64_t* count) {
        return with_training<Result>(self, [&](Training& one) {
          static_assert(std::is_reference_v<decltype(one.list_state())>, "keep the list alive");
          const std::vector<sk_own_state>& states = one.list_state();
          *first = states.data();
          *count = states.size();
        });
      };
    }
#define SHARDKEEP_ADD_HOOK(name) \
  if constexpr (requires { &Training::name; }) plugin.name = step_hook<Result, &Training::name>
    SHARDKEEP_ADD_HOOK(before_forward);
    SHARDKEEP_ADD_HOOK(after_forward);
    SHARDKEEP_ADD_HOOK(before_backward);
    SHARDKEEP_ADD_HOOK(after_backward);
    SHARDKEEP_ADD_HOOK(after_pass);
    SHARDKEEP_ADD_HOOK(before_step);
    SHARDKEEP_ADD_HOOK(after_step);
    SHARDKEEP_ADD_HOOK(reset_state);
    SHARDKEEP_ADD_HOOK(finish_step);
#undef SHARDKEEP_ADD_HOOK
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

  static sk_error* plan_save([[maybe_unused]] const sk_strategy* self, const sk_holdings* holdings,
                             sk_plan* plan) {
    return guard(SK_ERROR_PLUGIN, [&] {
      const Holdings held = Holdings::from_abi(holdings);
      if constexpr (requires(Strategy & any) { any.plan_save(held); }) {
        add(plan, reinterpret_cast<const Strategy*>(self)->plan_save(held));
      } else {
        add(plan, share_of_replicas(held));
      }
    });
  }

  static sk_error* plan_load([[maybe_unused]] const sk_strategy* self, const sk_holdings* holdings,
                             sk_plan* plan) {
    return guard(SK_ERROR_PLUGIN, [&] {
      const Holdings held = Holdings::from_abi(holdings);
      if constexpr (requires(Strategy & any) { any.plan_load(held); }) {
        add(plan, reinterpret_cast<const Strategy*>(self)->plan_load(held));
      } else {
        add(plan, everything_held(held));
      }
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
