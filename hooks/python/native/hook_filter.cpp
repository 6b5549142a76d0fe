// Goes before a process group's Python hook, and counts the collectives within a pass itself. With
// the caches as a layer's computing leaves them, a call into Python would take 50 us for each.
//
// It relies on one fact of torch, which _compat/hook_filter.py verifies first: that a group keeps
// its hooks in a std::map of std::function.
#include <pthread.h>

#include <cstdint>
#include <functional>
#include <map>

#include "shardkeep/gate.h"

namespace {

// The start of c10d::PreHookArgs.
struct Operation {
  std::uint8_t name;
};

using Hook = std::function<void(const Operation&)>;
using Hooks = std::map<std::int64_t, Hook>;

// As in _compat/hook_filter.py, which owns it.
struct Filter {
  int (*current_backward)();  // -1 outside any
  decltype(&sk_gate_bypass) bypass;
  sk_gate* gate;              // if the group has just one
  std::uint64_t collectives;  // a bit for each name that is one
  std::int64_t pass;          // the backward whose collectives are free; -1 for a forward's
  pthread_t thread;           // of that forward
  std::uint64_t counted;
  std::uint64_t last_name;  // that went on to Python

  bool counts(const Operation& operation) {
    // Each of these is a miss of the cache, and this way they overlap.
    __builtin_prefetch(gate);
    __builtin_prefetch(reinterpret_cast<const void*>(bypass));
    if (gate == nullptr || operation.name >= 64 || (collectives >> operation.name & 1) == 0 ||
        pass != current_backward() || (pass < 0 && thread != ::pthread_self())) {
      last_name = operation.name;
      return false;
    }
    ++counted;
    bypass(gate, SK_BYPASS_WITHIN_PASS);
    return true;
  }
};

}  // namespace

// `size` is where the group keeps the number of its hooks, which is the last word of their map.
extern "C" SK_EXPORT void shardkeep_filter_hook(void* size, std::int64_t id, void* filter) {
  Hooks& hooks = reinterpret_cast<Hooks*>(static_cast<std::size_t*>(size) + 1)[-1];
  if (!hooks.contains(id)) return;  // a subclass may keep its own
  Hook& hook = hooks[id];
  hook = [python = std::move(hook), own = static_cast<Filter*>(filter)](const Operation& next) {
    if (!own->counts(next)) python(next);
  };
}
