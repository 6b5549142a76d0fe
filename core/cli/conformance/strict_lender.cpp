#include "cli/conformance/strict_lender.h"

#include <algorithm>

#include "cli/conformance/isolation.h"
#include "shardkeep/abi.hpp"

namespace shardkeep::conformance {

StrictLender::StrictLender(Turns& turns, Meetings& meetings, int rank)
    : turns_(turns), meetings_(meetings), rank_(rank), groups_{{.size = turns.ranks()}} {}

template <auto kMethod, typename... Arguments>
sk_error* StrictLender::callback(void* context, Arguments... arguments) {
  return catch_errors([&] { (static_cast<StrictLender*>(context)->*kMethod)(arguments...); });
}

sk_lender StrictLender::table() {
  auto lender = make_sized<sk_lender>();
  lender.context = this;
  lender.allocate = callback<&StrictLender::allocate>;
  lender.set_resident = callback<&StrictLender::set_resident>;
  lender.copy = callback<&StrictLender::copy>;
  lender.split = callback<&StrictLender::split>;
  lender.all_reduce = callback<&StrictLender::all_reduce>;
  lender.all_gather = callback<&StrictLender::all_gather>;
  lender.reduce_scatter = callback<&StrictLender::reduce_scatter>;
  lender.is_done = callback<&StrictLender::is_done>;
  lender.wait = callback<&StrictLender::wait>;
  lender.any = callback<&StrictLender::any>;
  return lender;
}

void StrictLender::check_all_waited_for() const {
  if (!works_.empty()) fail_check("it never waited for {}", works_.begin()->second.meeting->call);
}

void StrictLender::allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer) {
  *buffer = memory_.allocate(dtype, count);
}

void StrictLender::set_resident(std::uint64_t buffer, std::uint32_t resident) {
  memory_.set_resident(buffer, resident != 0);
}

void StrictLender::copy(const sk_span* to, const sk_span* from) {
  const std::string use = "the target of a copy";
  memory_.check_usable(*to, use);
  if (from == nullptr) return memory_.write(*to, Numbers(to->count), use);
  if (from->count != to->count) fail_check("it copies {} elements to {}", from->count, to->count);
  memory_.write(*to, memory_.read(*from, "the source of a copy"), use);
}

void StrictLender::split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group) {
  const std::string groups = fmt::format("groups of {} that are {} apart", size, stride);
  const std::uint64_t extent = std::uint64_t{size} * stride;
  if (extent == 0 || turns_.ranks() % extent != 0) {
    fail_check("{} ranks cannot be split into {}", turns_.ranks(), groups);
  }
  finish(join(0, "a split into " + groups, {}));
  *group = groups_.size();
  groups_.push_back({static_cast<int>(size), static_cast<int>(stride)});
}

void StrictLender::all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work) {
  *work = start("an all_reduce", group, *summed, *summed, *summed);
}

void StrictLender::all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work) {
  const char* collective = "an all_gather";
  *work = start(collective, group, *whole, own_part(group, *whole, collective), *whole);
  works_.at(*work).sums = false;
}

void StrictLender::reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                                  std::uint64_t* work) {
  const char* collective = "a reduce_scatter";
  const std::string use = "the part of a reduce_scatter";
  const sk_span own = own_part(group, *whole, collective);
  memory_.check_usable(*part, use);
  if (part->count != own.count || memory_.dtype_of(*part, use) != memory_.dtype_of(own, use)) {
    fail_check("{} is {} {}, but a rank's share of the whole is {} {}", use, part->count,
               memory_.dtype_of(*part, use), own.count, memory_.dtype_of(own, use));
  }
  if (overlap(*part, *whole) && part->offset != own.offset) {
    fail_check("{} overlaps another rank's part of the whole", use);
  }
  *work = start(collective, group, *whole, *whole, *part);
  works_.at(*work).offset = own.offset - whole->offset;
}

void StrictLender::is_done(std::uint64_t work, std::uint32_t* done) {
  *done = work_at(work).is_done() ? 1 : 0;
  // A plugin may ask until it is.
  if (*done == 0) turns_.wait_until([] { return true; }, "polls");
}

void StrictLender::wait(std::uint64_t work) {
  const Work waited = work_at(work);
  Numbers result = finish(waited);
  result.erase(result.begin(), result.begin() + waited.offset);
  works_.erase(work);
  memory_.release(work);
  memory_.write(waited.result, result, "the result of a collective");
}

void StrictLender::any(std::uint8_t* flags, std::uint64_t count) {
  const Numbers sums =
      finish(join(0, fmt::format("an any of {} flags", count), Numbers(flags, flags + count)));
  std::transform(sums.begin(), sums.end(), flags, [](float sum) { return sum > 0 ? 1 : 0; });
}

const StrictLender::Group& StrictLender::group_at(std::uint64_t group) const {
  if (group == 0 || group >= groups_.size()) fail_check("no split has given group {}", group);
  return groups_[group];
}

const StrictLender::Work& StrictLender::work_at(std::uint64_t work) const {
  const auto found = works_.find(work);
  if (found == works_.end()) fail_check("work {} was never started, or already waited for", work);
  return found->second;
}

sk_span StrictLender::own_part(std::uint64_t group, const sk_span& whole, const char* collective) {
  const Group& ranks = group_at(group);
  memory_.check_usable(whole, fmt::format("the span of {}", collective));
  if (whole.count % ranks.size != 0) {
    fail_check("{} of {} elements does not divide among {} ranks", collective, whole.count,
               ranks.size);
  }
  const std::int64_t count = whole.count / ranks.size;
  return {whole.buffer, whole.offset + count * place_in(ranks), count};
}

StrictLender::Work StrictLender::join(std::uint64_t group, const std::string& call, Numbers input) {
  Group& ranks = groups_[group];
  const int place = place_in(ranks);
  const std::tuple key(group, rank_ - place * ranks.stride, ranks.started++);
  PendingCollective& meeting =
      meetings_.try_emplace(key, PendingCollective{call, rank_}).first->second;
  if (meeting.call != call) {
    fail_check("mismatched collectives: it starts {} where rank {} has started {}", call,
               meeting.first_caller, meeting.call);
  }
  meeting.inputs[place] = std::move(input);
  return {&meeting, ranks.size};
}

std::uint64_t StrictLender::start(const char* collective, std::uint64_t group, const sk_span& whole,
                                  const sk_span& input, const sk_span& result) {
  group_at(group);
  const std::string use = fmt::format("the span of {}", collective);
  const std::string call = fmt::format("{} of {} {} in group {}", collective, whole.count,
                                       memory_.dtype_of(whole, use), group);
  const std::uint64_t work = ++works_started_;
  works_[work] = join(group, call, memory_.read(input, use));
  works_[work].result = result;
  memory_.reserve(whole, work, collective);
  memory_.reserve(result, work, collective);
  return work;
}

Numbers StrictLender::finish(const Work& work) {
  if (!work.is_done()) {
    turns_.wait_until([&] { return work.is_done(); }, "waits for " + work.meeting->call);
  }
  Numbers result;
  for (const auto& [place, input] : work.meeting->inputs) {
    if (work.sums && place > 0) {
      std::transform(input.begin(), input.end(), result.begin(), result.begin(), std::plus<>());
    } else {
      result.insert(result.end(), input.begin(), input.end());
    }
  }
  return result;
}

}  // namespace shardkeep::conformance
