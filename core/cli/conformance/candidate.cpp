#include "cli/conformance/candidate.h"

#include <type_traits>

#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {
namespace {

// Core throws a hook's own error and its objection to a hook's answer alike.
thread_local Refusal last_hooks_refusal;

std::string unit_in(const void* /*argument*/) { return ""; }

std::string unit_in(const sk_event* event) {
  return event->unit < 0 ? "" : fmt::format(" of unit {}", event->unit);
}

// Replaces a hook with one that is an Activity. `kHook` gives each its own statics.
template <auto kHook, typename Result, typename... Arguments>
void wrap(Result (*&hook)(Arguments...), const char* hook_name) {
  if (hook == nullptr) return;
  static const auto original = hook;
  static const std::string label = std::string("in ") + hook_name;
  hook = [](Arguments... arguments) -> Result {
    const Activity activity((label + ... + unit_in(arguments)));
    try {
      if constexpr (std::is_void_v<Result>) {
        original(arguments...);
      } else {
        sk_error* error = original(arguments...);
        last_hooks_refusal.reset();
        if (error != nullptr) last_hooks_refusal = Error(error->code, "{}", error->message);
        return error;
      }
    } catch (...) {
      fail_check("an exception crossed the ABI: {}", current_error().what());
    }
  };
}

template <auto kHook>
void watch(sk_plugin& hooks, const char* name) {
  wrap<kHook>(hooks.*kHook, name);
}

}  // namespace

Candidate::Candidate(const PluginUnderTest& given) : subject(given) {
  const Activity activity("while loading");
  plugin = load_plugin(posix_file_system(), subject.file);
  sk_plugin& hooks = plugin.hooks;
  watch<&sk_plugin::create>(hooks, "create");
  watch<&sk_plugin::destroy>(hooks, "destroy");
  watch<&sk_plugin::plan_save>(hooks, "plan_save");
  watch<&sk_plugin::plan_load>(hooks, "plan_load");
  watch<&sk_plugin::after_load>(hooks, "after_load");
  watch<&sk_plugin::begin_training>(hooks, "begin_training");
  watch<&sk_plugin::end_training>(hooks, "end_training");
  watch<&sk_plugin::lay_out>(hooks, "lay_out");
  watch<&sk_plugin::before_forward>(hooks, "before_forward");
  watch<&sk_plugin::after_forward>(hooks, "after_forward");
  watch<&sk_plugin::before_backward>(hooks, "before_backward");
  watch<&sk_plugin::after_backward>(hooks, "after_backward");
  watch<&sk_plugin::after_pass>(hooks, "after_pass");
  watch<&sk_plugin::before_step>(hooks, "before_step");
  watch<&sk_plugin::after_step>(hooks, "after_step");
  watch<&sk_plugin::list_state>(hooks, "list_state");
  watch<&sk_plugin::reset_state>(hooks, "reset_state");
  watch<&sk_plugin::finish_step>(hooks, "finish_step");
}

Refusal Candidate::create(int ranks, Strategies& strategies) const {
  Strategies created;
  Refusal refusal = refusal_of_all(ranks, [&](int rank) {
    created.push_back(std::make_shared<Strategy>(plugin, subject.options, rank, ranks));
  });
  if (!refusal) strategies = std::move(created);
  return refusal;
}

Refusal refusal_of(const std::function<void()>& action) {
  last_hooks_refusal.reset();
  try {
    action();
    return std::nullopt;
  } catch (const Error&) {
    if (!last_hooks_refusal) throw;
    return last_hooks_refusal;
  }
}

Refusal refusal_of_all(int ranks, const std::function<void(int rank)>& action) {
  Refusal first;
  std::vector<int> refusers;
  for (int rank = 0; rank < ranks; ++rank) {
    const Activity activity(fmt::format("rank {}", rank));
    const Refusal refusal = refusal_of([&] { action(rank); });
    if (refusal) refusers.push_back(rank);
    if (!first) first = refusal;
  }
  if (first && std::ssize(refusers) < ranks) {
    fail_check("only {} refused: {}", list_ranks(refusers), first->what());
  }
  return first;
}

std::string count_ranks(int ranks) { return show_count(ranks, "rank"); }

bool Tally::add(const Refusal& refusal) {
  if (!refusal) {
    ++accepted_;
  } else if (refused_++ == 0) {
    first_refusal_ = Activity::trail() + ": " + refusal->what();
  }
  return !refusal;
}

Verdict Tally::verdict(Outcome if_all_refused) const {
  if (accepted_ == 0) return {if_all_refused, "it refused every case, such as " + first_refusal_};
  std::string detail = show_count(accepted_, "case");
  if (refused_ > 0) detail += fmt::format("; it refused {}, such as {}", refused_, first_refusal_);
  return {Outcome::kPassed, detail};
}

}  // namespace shardkeep::conformance
