#include "cli/conformance/strict_lender.h"

#include <algorithm>
#include <cmath>

#include "cli/conformance/isolation.h"
#include "shardkeep/abi.hpp"
#include "training/checked_lender.h"

namespace shardkeep::conformance {
namespace {

// After each addition it rounds, as a ring does.
Numbers sum_inputs(const Inputs& inputs, const std::string& dtype) {
  Numbers sums(inputs.at(0)[0].size());
  for (const auto& [place, input] : inputs) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = round_to(dtype, sums[i] + input[0][i]);
  }
  return sums;
}

Numbers join_inputs(const Inputs& inputs, int index) {
  Numbers joined;
  for (const auto& [place, input] : inputs) {
    joined.insert(joined.end(), input[index].begin(), input[index].end());
  }
  return joined;
}

Numbers join_only_inputs(const Inputs& inputs) { return join_inputs(inputs, 0); }

StrictMemory& memory_of(void* lender) { return static_cast<StrictLender*>(lender)->memory(); }

}  // namespace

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
  lender.broadcast = callback<&StrictLender::broadcast>;
  lender.reduce = callback<&StrictLender::reduce>;
  lender.all_gather_uneven = callback<&StrictLender::all_gather_uneven>;
  lender.all_to_all = callback<&StrictLender::all_to_all>;
  lender.scale = [](void* self, const sk_span* span, double factor) {
    return catch_errors([&] { memory_of(self).scale(*span, factor); });
  };
  lender.add = [](void* self, const sk_span* to, const sk_span* from, double factor) {
    return catch_errors([&] { memory_of(self).add(*to, *from, factor); });
  };
  lender.quantize = [](void* self, const sk_span* codes, const sk_span* scales,
                       const sk_span* from) {
    return catch_errors([&] { memory_of(self).quantize(*codes, *scales, *from); });
  };
  lender.dequantize = [](void* self, const sk_span* to, const sk_span* codes,
                         const sk_span* scales) {
    return catch_errors([&] { memory_of(self).dequantize(*to, *codes, *scales); });
  };
  // The checks read state through its spans, since floats stand for every dtype.
  lender.locate = [](void*, const sk_span*, void**, std::uint32_t*) -> sk_error* {
    return nullptr;
  };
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
  *work = start({"an all_reduce",
                 group,
                 fmt::to_string(summed->count),
                 *summed,
                 {*summed},
                 *summed,
                 summing(*summed)});
}

void StrictLender::all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work) {
  const char* collective = "an all_gather";
  *work = start({collective,
                 group,
                 fmt::to_string(whole->count),
                 *whole,
                 {own_part(group, *whole, collective)},
                 *whole,
                 join_only_inputs});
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
  const auto combine = [sum = summing(*whole), first = own.offset - whole->offset](auto& inputs) {
    const Numbers sums = sum(inputs);
    return Numbers(sums.begin() + first, sums.end());
  };
  *work =
      start({collective, group, fmt::to_string(whole->count), *whole, {*whole}, *part, combine});
}

void StrictLender::broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root,
                             std::uint64_t* work) {
  const auto combine = [root](const Inputs& inputs) {
    return inputs.at(static_cast<int>(root))[0];
  };
  *work = start({"a broadcast",
                 group,
                 fmt::format("place {}'s {}", root, span->count),
                 *span,
                 {*span},
                 *span,
                 combine});
}

void StrictLender::reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root,
                          std::uint64_t* work) {
  const bool is_root = place_in(group_at(group)) == static_cast<int>(root);
  const Combine lose = [count = summed->count](const Inputs&) { return Numbers(count, NAN); };
  *work = start({"a reduce",
                 group,
                 fmt::format("place {}'s {}", root, summed->count),
                 *summed,
                 {*summed},
                 *summed,
                 is_root ? summing(*summed) : lose});
}

void StrictLender::all_gather_uneven(std::uint64_t group, const sk_span* whole,
                                     const std::int64_t* counts, std::uint64_t* work) {
  const Group& ranks = group_at(group);
  *work = start({"an all_gather_uneven",
                 group,
                 fmt::format("{}", fmt::join(counts, counts + ranks.size, " + ")),
                 *whole,
                 {parts_of(group, *whole, counts)[place_in(ranks)]},
                 *whole,
                 join_only_inputs});
}

void StrictLender::all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                              const sk_span* from, const std::int64_t* from_counts,
                              std::uint64_t* work) {
  const auto combine = [own = place_in(group_at(group)),
                        wanted = parts_of(group, *to, to_counts)](const Inputs& inputs) {
    for (const auto& [place, input] : inputs) {
      if (std::ssize(input[own]) == wanted[place].count) continue;
      fail_check("in an all_to_all it expects {} elements of place {}, which sends {}",
                 wanted[place].count, place, input[own].size());
    }
    return join_inputs(inputs, own);
  };
  *work = start(
      {"an all_to_all", group, "some", *from, parts_of(group, *from, from_counts), *to, combine});
}

void StrictLender::is_done(std::uint64_t work, std::uint32_t* done) {
  *done = work_at(work).is_done() ? 1 : 0;
  // A plugin may ask until it is.
  if (*done == 0) turns_.wait_until([] { return true; }, "polls");
}

void StrictLender::wait(std::uint64_t work) {
  const Work waited = work_at(work);
  const Numbers result = waited.combine(finish(waited));
  works_.erase(work);
  memory_.release(work);
  memory_.write(waited.result, result, "the result of a collective");
}

void StrictLender::any(std::uint8_t* flags, std::uint64_t count) {
  const Work work =
      join(0, fmt::format("an any of {} flags", count), {Numbers(flags, flags + count)});
  const Numbers sums = sum_inputs(finish(work), "F32");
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

std::vector<sk_span> StrictLender::parts_of(std::uint64_t group, const sk_span& whole,
                                            const std::int64_t* counts) const {
  const int size = group_at(group).size;
  std::vector<sk_span> parts;
  for (std::int64_t offset = whole.offset; std::ssize(parts) < size; offset += parts.back().count) {
    const std::int64_t count = counts != nullptr ? counts[parts.size()] : whole.count / size;
    parts.push_back({whole.buffer, offset, count});
  }
  return parts;
}

StrictLender::Combine StrictLender::summing(const sk_span& span) {
  return [dtype = memory_.dtype_of(span, "the span of a sum")](const Inputs& inputs) {
    return sum_inputs(inputs, dtype);
  };
}

StrictLender::Work StrictLender::join(std::uint64_t group, const std::string& call,
                                      std::vector<Numbers> input) {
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

std::uint64_t StrictLender::start(const Call& call) {
  group_at(call.group);
  const std::string use = fmt::format("the span of {}", call.collective);
  const std::string shown = fmt::format("{} of {} {} in group {}", call.collective, call.terms,
                                        memory_.dtype_of(call.source, use), call.group);
  memory_.check_usable(call.result, use);
  std::vector<Numbers> input;
  input.reserve(call.inputs.size());
  for (const sk_span& span : call.inputs) input.push_back(memory_.read(span, use));
  const std::uint64_t number = ++works_started_;
  Work& work = works_[number] = join(call.group, shown, std::move(input));
  work.combine = call.combine;
  work.result = call.result;
  memory_.reserve(call.source, number, call.collective);
  memory_.reserve(call.result, number, call.collective);
  return number;
}

const Inputs& StrictLender::finish(const Work& work) {
  if (!work.is_done()) {
    turns_.wait_until([&] { return work.is_done(); }, "waits for " + work.meeting->call);
  }
  return work.meeting->inputs;
}

}  // namespace shardkeep::conformance
