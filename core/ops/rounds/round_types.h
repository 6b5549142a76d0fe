// The types of a round's reports and decision, and their passage through payloads.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "base/wire.h"
#include "protocol/message.h"

namespace shardkeep {

// A report or a decision that says only that its rank has come this far.
struct Nothing {};

struct NoJudge {
  void operator()(const auto&) const {}
};

inline bool are_all_true(const std::vector<bool>& reports) {
  return std::ranges::count(reports, false) == 0;
}

template <typename Judge, typename Report>
auto run_judge(const Judge& judge, std::vector<Report> reports) {
  if constexpr (std::is_void_v<decltype(judge(std::move(reports)))>) {
    judge(std::move(reports));
    return Nothing();
  } else {
    return judge(std::move(reports));
  }
}

template <typename Judge, typename Report>
using DecisionOf = decltype(run_judge(std::declval<const Judge&>(), std::vector<Report>()));

Payload encode_payload(const auto& value) { return make_payload(to_wire(value)); }

template <typename Value>
Value decode_payload(const Payload& payload) {
  return from_wire<Value>(*payload);
}

// In the order of the ranks.
template <typename Report>
std::vector<Report> decode_reports(const AllReports& all) {
  std::vector<Report> reports;
  reports.reserve(all.payload_of_rank.size());
  // Decoding takes hardly longer than a copy would.
  for (const std::uint32_t which : all.payload_of_rank) {
    reports.push_back(from_wire<Report>(all.payloads.at(which)));
  }
  return reports;
}

}  // namespace shardkeep
