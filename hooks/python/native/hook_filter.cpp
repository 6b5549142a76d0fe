// Goes before a process group's Python hook. It takes a pass's first collective through the gate,
// and counts the rest. With the caches as a layer's computing leaves them, Python would take 140 us
// for the first and 50 us for each other.
//
// It relies on one fact of torch, which _compat/hook_filter.py verifies first: that a group keeps
// its hooks in a std::map of std::function.
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>

#include "python.h"
#include "shardkeep/gate.h"

namespace {

// The start of c10d::PreHookArgs.
struct Operation {
  std::uint8_t name;
};

using Hook = std::function<void(const Operation&)>;
using Hooks = std::map<std::int64_t, Hook>;

// As Python's threading.get_ident().
pthread_t this_thread() {
#ifdef __x86_64__
  return reinterpret_cast<pthread_t>(__builtin_thread_pointer());  // a call would miss the cache
#else
  return ::pthread_self();
#endif
}

// The function is one of shardkeep_infallible's.
bool ask(PyObject* function) {
  const int state = PyGILState_Ensure();
  PyObject* const answer = PyObject_CallObject(function, nullptr);
  const bool is_yes = PyObject_IsTrue(answer) == 1;
  Py_DecRef(answer);
  PyGILState_Release(state);
  return is_yes;
}

// As in _compat/hook_filter.py.
struct Filter {
  int (*current_backward)();  // -1 outside any
  sk_gate_counts* counts;     // of the group's gate, if it has just one
  std::uint64_t collectives;  // a bit for each name that is one
  std::int64_t pass;          // the backward whose collectives are free; -1 for a forward's
  pthread_t thread;           // of that forward
  std::uint64_t counted;
  std::uint64_t last_name;  // that was not only counted
  std::uint64_t may_stop;   // Python has nothing to do before the next pass
  Hook* python;
  sk_gate* gate;
  decltype(&sk_gate_reach) reach;
  decltype(&sk_gate_withdraw) withdraw;
  sk_error* error;          // of `reach`, for `wait` to take
  PyObject* enter_forward;  // whether there is one, whose end then ends the pass
  PyObject* wait;           // whether the gate has opened
  std::array<const char*, 64> names;

  // Otherwise the Python hook must see it.
  bool takes(const Operation& operation) {
    const int backward = current_backward();
    sk_gate_counts* const own = counts;  // which another thread may take away
    const bool is_known =
        own != nullptr && operation.name < names.size() && (collectives >> operation.name & 1) != 0;
    if (is_known && pass == backward && (pass >= 0 || thread == this_thread())) {
      std::atomic_ref(own->by_trainer)
          .store(++std::atomic_ref(own->all), std::memory_order_release);
    } else {
      last_name = operation.name;
      if (!is_known || may_stop == 0 || !begins_pass(names[operation.name], backward)) return false;
    }
    ++counted;
    return true;
  }

  bool begins_pass(const char* name, int backward) {
    if (backward < 0 && !ask(enter_forward)) return false;
    std::uint32_t is_open = 0;
    sk_gate* const reached = gate;
    error = reach(reached, name, &is_open);
    const bool is_counted = error == nullptr;
    if (is_open == 0 && !ask(wait)) {
      if (is_counted) withdraw(reached);
      return false;
    }
    pass = backward;
    thread = this_thread();
    return true;
  }
};

}  // namespace

// `size` is where the group keeps the number of its hooks, which is the last word of their map.
extern "C" SK_EXPORT void shardkeep_filter_hook(void* size, std::int64_t id, Filter* filter) {
  Hooks& hooks = reinterpret_cast<Hooks*>(static_cast<std::size_t*>(size) + 1)[-1];
  if (!hooks.contains(id)) return;  // a subclass may keep its own
  // Never freed, and so neither is the filter. A function that owned it would not lie in the map's
  // own node, which costs one more miss of the cache for each collective.
  filter->python = new Hook(std::move(hooks[id]));
  hooks[id] = [filter, last_counts = static_cast<void*>(nullptr)](const Operation& next) mutable {
    __builtin_prefetch(std::atomic_ref(last_counts).load(std::memory_order_relaxed), 1);
    std::atomic_ref(last_counts).store(filter->counts, std::memory_order_relaxed);
    if (!filter->takes(next)) (*filter->python)(next);
  };
}
