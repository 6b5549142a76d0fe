#include "gate/gates.h"

#include <torch/csrc/autograd/engine.h>

#include "calls.h"

namespace shardkeep::detail {
namespace {

// For how long a collective is held that the program may have left running.
constexpr double kPatienceSeconds = 10;

}  // namespace

void Gates::add_keeper(const std::shared_ptr<sk_keeper>& keeper) {
  note_trainer();
  const std::lock_guard lock(mutex_);
  std::erase_if(keepers_, [](const auto& one) { return one.expired(); });
  keepers_.push_back(keeper);
  for (auto& [name, group] : groups_) connect(group, keeper);
}

Gates::OfGroup& Gates::add_group(const std::string& name, std::vector<std::uint32_t> members) {
  const std::lock_guard lock(mutex_);
  OfGroup& group = groups_[name] = {name, std::move(members)};
  for (const std::weak_ptr<sk_keeper>& keeper : keepers_) {
    if (const std::shared_ptr<sk_keeper> alive = keeper.lock()) connect(group, alive);
  }
  return group;
}

void Gates::connect(OfGroup& group, const std::shared_ptr<sk_keeper>& keeper) {
  if (group.members.size() == 1) return;
  sk_gate* gate = nullptr;
  check(sk_keeper_gate(keeper.get(), group.name.c_str(), group.members.data(), group.members.size(),
                       &gate));
  std::erase_if(group.gates, [](const auto& one) { return one.first.expired(); });
  group.gates.emplace_back(keeper, gate);
}

Gates::Open Gates::open_gates(OfGroup& group) {
  const std::lock_guard lock(mutex_);
  Open open;
  for (const auto& [keeper, gate] : group.gates) {
    if (std::shared_ptr<sk_keeper> alive = keeper.lock()) open.emplace_back(std::move(alive), gate);
  }
  return open;
}

void Gates::begin_forward() {
  if (torch::autograd::get_current_graph_task_id() < 0) note_trainer();
  if (forward_depth_++ == 0) ++forwards_;
}

bool Gates::is_background() const {
  return trainer_ != std::this_thread::get_id() && torch::autograd::get_current_graph_task_id() < 0;
}

void Gates::reach(const Open& gates, const char* name) {
  std::uint32_t is_open = 0;
  for (const auto& [keeper, gate] : gates) check(sk_gate_reach(gate, name, &is_open));
}

void Gates::before_collective(OfGroup& group, const Call& call) {
  const Open gates = open_gates(group);
  if (is_background()) {
    for (const auto& [keeper, gate] : gates) sk_gate_bypass(gate, SK_BYPASS_BACKGROUND);
    return;
  }
  const int backward = torch::autograd::get_current_graph_task_id();
  const bool is_in_pass = backward >= 0 || forward_depth_ > 0;
  const std::pair<int, std::uint64_t> pass{backward, backward < 0 ? forwards_.load() : 0};
  std::unique_lock lock(mutex_);
  const bool is_free = is_in_pass && std::exchange(group.pass, pass) == pass;
  lock.unlock();
  if (is_free) {
    for (const auto& [keeper, gate] : gates) sk_gate_bypass(gate, SK_BYPASS_WITHIN_PASS);
    return;
  }

  const bool is_let_through =
      call.may_be_left_running && !is_in_pass && call.timeout_seconds > kPatienceSeconds;
  reach(gates, call.name);
  try {
    std::uint32_t is_open = 1;
    for (auto next = gates.begin(); next != gates.end() && is_open != 0; ++next) {
      check(is_let_through ? sk_gate_wait(next->second, kPatienceSeconds, &is_open)
                           : sk_gate_wait(next->second, call.timeout_seconds, nullptr));
    }
  } catch (...) {
    for (const auto& [keeper, gate] : gates) sk_gate_withdraw(gate);
    throw;
  }
}

void Gates::count(OfGroup& group, const char* name) { reach(open_gates(group), name); }

void Gates::before_transfer(OfGroup& group, int peer, bool is_send) {
  if (peer >= std::ssize(group.members)) return;  // which the group itself refuses
  const int other = peer < 0 ? -1 : static_cast<int>(group.members[peer]);
  for (const auto& [keeper, gate] : open_gates(group)) {
    check(sk_keeper_note_transfer(keeper.get(), is_send ? rank_ : other, is_send ? other : rank_,
                                  is_background() ? 1 : 0));
  }
}

}  // namespace shardkeep::detail
