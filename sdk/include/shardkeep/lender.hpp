// The lender of lender.h with C++'s types. A failure throws, and Plugin passes it on.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/lender.h"

namespace shardkeep {

// A lender's error on its way up through a hook.
struct LenderFailure {
  sk_error* error;
};

// The part at `index`, of so many equal ones.
inline sk_span equal_part(const sk_span& whole, std::int64_t index, std::int64_t parts) {
  const std::int64_t count = whole.count / parts;
  return {whole.buffer, whole.offset + index * count, count};
}

class LentCalls {
 public:
  using Group = std::uint64_t;
  using Work = std::uint64_t;
  using Counts = std::vector<std::int64_t>;

  explicit LentCalls(const sk_lender* table) : table_(read_sized(table)) {}

  sk_span allocate(const char* dtype, std::int64_t count) const {
    return {get(table_.allocate, dtype, count), 0, count};
  }
  // Both are for the span's whole buffer.
  void make_resident(const sk_span& span) const { call(table_.set_resident, span.buffer, 1U); }
  void free(const sk_span& span) const { call(table_.set_resident, span.buffer, 0U); }

  void zero(const sk_span& span) const { call(table_.copy, &span, nullptr); }
  void copy(const sk_span& to, const sk_span& from) const { call(table_.copy, &to, &from); }
  void scale(const sk_span& span, double factor) const { call(table_.scale, &span, factor); }
  void add(const sk_span& to, const sk_span& from, double factor = 1) const {
    call(table_.add, &to, &from, factor);
  }
  void quantize(const sk_span& codes, const sk_span& scales, const sk_span& from) const {
    call(table_.quantize, &codes, &scales, &from);
  }
  void dequantize(const sk_span& to, const sk_span& codes, const sk_span& scales) const {
    call(table_.dequantize, &to, &codes, &scales);
  }

  Group split(std::uint32_t size, std::uint32_t stride = 1) const {
    return get(table_.split, size, stride);
  }

  [[nodiscard]] Work all_reduce(Group group, const sk_span& summed) const {
    return get(table_.all_reduce, group, &summed);
  }
  [[nodiscard]] Work all_gather(Group group, const sk_span& whole) const {
    return get(table_.all_gather, group, &whole);
  }
  [[nodiscard]] Work all_gather(Group group, const sk_span& whole, const Counts& counts) const {
    return get(table_.all_gather_uneven, group, &whole, counts.data());
  }
  [[nodiscard]] Work reduce_scatter(Group group, const sk_span& part, const sk_span& whole) const {
    return get(table_.reduce_scatter, group, &part, &whole);
  }
  [[nodiscard]] Work broadcast(Group group, const sk_span& span, std::uint32_t root) const {
    return get(table_.broadcast, group, &span, root);
  }
  [[nodiscard]] Work reduce(Group group, const sk_span& summed, std::uint32_t root) const {
    return get(table_.reduce, group, &summed, root);
  }
  [[nodiscard]] Work all_to_all(Group group, const sk_span& to, const sk_span& from) const {
    return get(table_.all_to_all, group, &to, nullptr, &from, nullptr);
  }
  [[nodiscard]] Work all_to_all(Group group, const sk_span& to, const Counts& to_counts,
                                const sk_span& from, const Counts& from_counts) const {
    return get(table_.all_to_all, group, &to, to_counts.data(), &from, from_counts.data());
  }

  bool is_done(Work work) const {
    std::uint32_t done = 0;
    call(table_.is_done, work, &done);
    return done != 0;
  }
  void wait(Work work) const { call(table_.wait, work); }
  void any(std::vector<std::uint8_t>& flags) const { call(table_.any, flags.data(), flags.size()); }

 private:
  template <typename Function, typename... Arguments>
  void call(Function function, Arguments... arguments) const {
    if (sk_error* error = function(table_.context, arguments...)) throw LenderFailure{error};
  }

  template <typename Function, typename... Arguments>
  std::uint64_t get(Function function, Arguments... arguments) const {
    std::uint64_t result = 0;
    call(function, arguments..., &result);
    return result;
  }

  sk_lender table_;
};

}  // namespace shardkeep
