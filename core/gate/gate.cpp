#include "gate/gate.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The last member to come wakes the others. These pauses are for what wakes nobody: a cycle of
// waits, a death, a member that did not stop at the gate.
constexpr std::chrono::microseconds kFirstLook = 2ms;
constexpr std::chrono::microseconds kSlowestLook = 32ms;
// Most waits are over sooner, and need no survey of the hosts.
constexpr std::chrono::microseconds kFirstSurvey = 10ms;
constexpr std::chrono::microseconds kSlowestSurvey = 250ms;
// A longer gap means that this process did not run, which says nothing about the others.
constexpr std::chrono::microseconds kLongestGap = 1s;
constexpr std::chrono::microseconds kAnswerPatience = 2s;

std::string name_of_end(int rank) { return fmt::format("{}>", rank); }

}  // namespace

Gate::Gate(Settings settings, std::unique_ptr<SharedCounters> counters,
           std::function<void(Message)> post)
    : settings_(settings), counters_(std::move(counters)), post_(std::move(post)) {}

Gate::Group& Gate::group(const std::string& name, std::vector<int> members) {
  std::sort(members.begin(), members.end());
  const bool is_valid = std::binary_search(members.begin(), members.end(), settings_.rank) &&
                        members.front() >= 0 && members.back() < settings_.ranks &&
                        std::adjacent_find(members.begin(), members.end()) == members.end();
  if (!is_valid || name.empty()) {
    throw Error(SK_ERROR_CALL,
                "the group '{}' needs a name, and as members rank {} and other ranks below {}, "
                "each once",
                name, settings_.rank, settings_.ranks);
  }
  const std::string identity = fmt::format("{}/{}", fmt::join(members, ","), name);
  return find_or_add(identity, name, std::move(members), -1);
}

Gate::Group& Gate::find_or_add(const std::string& identity, const std::string& name,
                               std::vector<int> members, int receiver) {
  Checksum key;
  key.add(identity);
  const Lock lock(mutex_);
  if (const auto known = groups_.find(key.value()); known != groups_.end()) return known->second;
  Group group{name, std::move(members)};
  if (name.empty() && group.members.size() == 2) group.direction = identity;
  group.own = &counters_->add(key.value(), Members::of(group.members), receiver);
  for (const int member : group.members) {
    if (counters_->is_on_host(member)) group.here.emplace_back(member, nullptr);
  }
  return groups_[key.value()] = std::move(group);
}

bool Gate::reach(Group& group, const std::string& collective) {
  {
    const Lock lock(mutex_);
    group.collective = collective;
    last_ = {collective, group.name, group.own->count + 1};
  }
  counters_->set_away(false);
  bypass(group, false);
  if (!holds(group) || has_left_) return true;
  if (!is_open(group)) return false;
  counters_->wake();
  return true;
}

void Gate::withdraw(Group& group) {
  group.own->by_trainer = --group.own->count;
  const Lock lock(mutex_);
  last_.reset();
}

void Gate::note_transfer(int sender, int receiver, bool is_background) {
  if (std::max(sender, receiver) >= settings_.ranks || receiver < 0) {
    throw Error(SK_ERROR_CALL, "there is no rank {}", sender == settings_.rank ? receiver : sender);
  }
  if (sender == receiver) return;
  const auto [lower, higher] = std::minmax(sender, receiver);
  std::vector<int> members = sender < 0 ? std::vector{receiver} : std::vector{lower, higher};
  const std::string identity = fmt::format("{}>{}", std::max(sender, -1), receiver);
  bypass(find_or_add(identity, "", std::move(members), receiver), is_background);
}

// Also tells the coordinator, once for the host, when all members here have come.
bool Gate::is_open(Group& group) {
  const std::int64_t count = group.own->count;
  if (group.own->permitted >= count) return true;
  Lock lock(mutex_);
  for (auto& [member, counter] : group.here) {
    if (counter == nullptr) counter = counters_->find(member, group.own->group);
    if (counter == nullptr || counter->count < count) return false;
  }
  if (group.here.size() == group.members.size()) return true;
  std::atomic<std::int64_t>& reported = group.here.front().second->reported;
  lock.unlock();
  std::int64_t before = reported;
  if (before < count && reported.compare_exchange_strong(before, count)) {
    post_(Message{HostReached{group.own->group, count, static_cast<int>(group.here.size()),
                              group.own->members.size}});
  }
  return false;
}

bool Gate::wait(Group& group, double seconds, const std::function<void()>& check) {
  if (!holds(group)) return true;
  const auto stop_waiting = [](SharedCounter* counter) { counter->is_waiting = false; };
  const std::unique_ptr<SharedCounter, decltype(stop_waiting)> waiting(group.own);
  waiting->is_waiting = true;

  std::chrono::microseconds waited{0};
  std::chrono::microseconds next_survey = kFirstSurvey;
  for (Clock::time_point last = Clock::now();;) {
    const std::uint32_t ticket = counters_->ticket();
    if (has_left_ || is_open(group)) return true;
    if (waited >= kFirstLook && must_not_hold(group)) return true;
    if (std::chrono::duration<double>(waited).count() >= seconds) return false;
    if (waited >= kSlowestLook) check();
    if (settings_.has_other_hosts && waited >= next_survey) {
      const std::chrono::microseconds interval = std::min(waited, kSlowestSurvey);
      if (counters_->take_turn_to_ask(interval / 2)) post_(Message{CountersQuery()});
      next_survey = waited + interval;
    }
    counters_->sleep(ticket, std::clamp(waited, kFirstLook, kSlowestLook));
    const Clock::time_point now = Clock::now();
    waited += std::min(std::chrono::ceil<std::chrono::microseconds>(now - last), kLongestGap);
    last = now;
  }
}

// Without a rank no save can succeed, and the collective itself reports its loss.
bool Gate::must_not_hold(const Group& group) const {
  if (counters_->has_lost_a_rank() || (settings_.has_other_hosts && is_coordinator_lost_)) {
    return true;
  }
  const std::map<int, RankCounters> counters = counters_->read_all();
  return Waits(counters).may_pass(settings_.rank, counter_of(group));
}

Counter Gate::counter_of(const Group& group) {
  return {group.own->group, group.own->count, group.own->members};
}

std::string Gate::explain_wait(Group& group) {
  std::vector<int> missing;
  Lock lock(mutex_);
  if (group.here.size() < group.members.size()) {
    missing_.reset();
    lock.unlock();
    post_(Message{MissingRanks{counter_of(group)}});
    lock.lock();
    answered_.wait_for(lock, kAnswerPatience, [&] { return missing_.has_value(); });
    missing = missing_.value_or(missing);
    std::erase_if(missing, [&](int member) { return counters_->is_on_host(member); });
  }
  for (const auto& [member, known] : group.here) {
    const SharedCounter* counter = counters_->find(member, group.own->group);
    if (counter == nullptr || counter->count < group.own->count) missing.push_back(member);
  }
  std::sort(missing.begin(), missing.end());
  return describe_wait({group.collective, group.name}, missing);
}

Counts Gate::counts(bool by_trainer) const {
  const Lock lock(mutex_);
  Counts counts;
  for (const auto& [key, group] : groups_) {
    if (group.name.empty()) continue;
    counts[group.name] += by_trainer ? group.own->by_trainer : group.own->count;
  }
  return counts;
}

Counts Gate::transfers() const {
  const Lock lock(mutex_);
  Counts counts{{name_of_end(settings_.rank), 0}};
  for (const auto& [key, group] : groups_) {
    if (!group.direction.empty()) counts[group.direction] = group.own->by_trainer;
  }
  return counts;
}

Counts Gate::new_transfers_with(const Counts& others) const {
  const Lock lock(mutex_);
  Counts zeros;
  for (const auto& [key, group] : groups_) {
    if (group.direction.empty() || others.contains(group.direction)) continue;
    const int other = group.members[0] + group.members[1] - settings_.rank;
    if (others.contains(name_of_end(other))) zeros[group.direction] = 0;
  }
  return zeros;
}

Counts Gate::new_groups_with(int member) const {
  const Lock lock(mutex_);
  Counts zeros;
  for (const auto& [key, group] : groups_) {
    const bool is_member = std::binary_search(group.members.begin(), group.members.end(), member);
    if (!group.name.empty() && is_member && group.own->count == 1) zeros[group.name] = 0;
  }
  return zeros;
}

std::optional<GateWait> Gate::last_reached() const {
  const Lock lock(mutex_);
  return last_;
}

void Gate::leave() {
  if (!has_left_.exchange(true)) counters_->leave();
}

void Gate::set_coordinator_lost(bool is_lost) { is_coordinator_lost_ = is_lost; }

std::optional<Message> Gate::receive(const Message& message) {
  if (message.is<CountersQuery>()) {
    HostCounters answer;
    for (auto& [rank, own] : counters_->read_all()) answer.ranks.push_back(std::move(own));
    return Message{answer};
  }
  if (message.is<Permits>()) {
    for (const auto& [rank, group, count] : message.as<Permits>().permits) {
      counters_->permit(rank, group, count);
    }
    counters_->wake();
  } else {
    const Lock lock(mutex_);
    missing_ = message.as<MissingRanks>().ranks;
    answered_.notify_all();
  }
  return std::nullopt;
}

}  // namespace shardkeep
