// A lender in memory that grants no more than lender.h promises: a collective's result appears only
// when it is waited for, and a call that breaks a rule fails the check.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "cli/conformance/strict_memory.h"
#include "cli/conformance/turns.h"

namespace shardkeep::conformance {

// By place in the group. A rank gives one run of numbers, or in an all_to_all one for each place.
using Inputs = std::map<int, std::vector<Numbers>>;

// One collective, as far as its group's ranks have started it.
struct PendingCollective {
  std::string call;  // all that the ranks must agree on
  int first_caller = 0;
  Inputs inputs;
};

// By group, the group's lowest rank, and how many collectives it had before. All ranks share them.
using Meetings = std::map<std::tuple<std::uint64_t, int, int>, PendingCollective>;

class StrictLender {
 public:
  StrictLender(Turns& turns, Meetings& meetings, int rank);
  StrictLender(const StrictLender&) = delete;
  StrictLender& operator=(const StrictLender&) = delete;

  sk_lender table();
  StrictMemory& memory() { return memory_; }
  void check_all_waited_for() const;

 private:
  struct Group {
    int size = 1;
    int stride = 1;
    int started = 0;
  };

  // Gives this rank's result.
  using Combine = std::function<Numbers(const Inputs&)>;

  // What a rank brings to a collective. The spans are the lender's until it is over.
  struct Call {
    const char* collective;
    std::uint64_t group;
    std::string terms;  // that the ranks must agree on, beside the dtype
    sk_span source;
    std::vector<sk_span> inputs;
    sk_span result;
    Combine combine;
  };

  struct Work {
    const PendingCollective* meeting = nullptr;
    int size = 1;
    Combine combine;
    sk_span result{};

    bool is_done() const { return std::ssize(meeting->inputs) == size; }
  };

  template <auto kMethod, typename... Arguments>
  static sk_error* callback(void* context, Arguments... arguments);

  void allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer);
  void set_resident(std::uint64_t buffer, std::uint32_t resident);
  void copy(const sk_span* to, const sk_span* from);
  void split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group);
  void all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work);
  void all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work);
  void reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                      std::uint64_t* work);
  void broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root, std::uint64_t* work);
  void reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root, std::uint64_t* work);
  void all_gather_uneven(std::uint64_t group, const sk_span* whole, const std::int64_t* counts,
                         std::uint64_t* work);
  void all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                  const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work);
  void is_done(std::uint64_t work, std::uint32_t* done);
  void wait(std::uint64_t work);
  void any(std::uint8_t* flags, std::uint64_t count);

  const Group& group_at(std::uint64_t group) const;
  const Work& work_at(std::uint64_t work) const;
  int place_in(const Group& group) const { return rank_ / group.stride % group.size; }
  sk_span own_part(std::uint64_t group, const sk_span& whole, const char* collective);
  std::vector<sk_span> parts_of(std::uint64_t group, const sk_span& whole,
                                const std::int64_t* counts) const;
  Combine summing(const sk_span& span);
  Work join(std::uint64_t group, const std::string& call, std::vector<Numbers> input);
  std::uint64_t start(const Call& call);
  const Inputs& finish(const Work& work);

  Turns& turns_;
  Meetings& meetings_;
  const int rank_;
  StrictMemory memory_;
  std::vector<Group> groups_;  // the first has all ranks, and is the lender's own
  std::map<std::uint64_t, Work> works_;
  std::uint64_t works_started_ = 0;
};

}  // namespace shardkeep::conformance
