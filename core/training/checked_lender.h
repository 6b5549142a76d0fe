// The lender as a strategy gets it: the trainer's, behind one check of the arguments that serves
// for all trainers. ABI 1.0 had no such check, so its calls are passed on as they are.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "base/error.h"
#include "shardkeep/lender.h"

namespace shardkeep {

class CheckedLender {
 public:
  // Optional. It hears of a wrong call before the strategy does, which may ignore the error.
  using OnMisuse = std::function<void(const Error&)>;

  CheckedLender(const sk_lender& lent, int rank, OnMisuse on_misuse);
  CheckedLender(const CheckedLender&) = delete;
  CheckedLender& operator=(const CheckedLender&) = delete;

  const sk_lender& table() const { return table_; }
  // How many the strategy has started.
  std::uint64_t collectives() const { return collectives_; }

  struct Place {
    std::string dtype;
    void* data = nullptr;
    std::uint32_t device = SK_HOST;
  };
  // From now on the span's buffer cannot be freed.
  Place pin(const sk_span& span, const std::string& use);

 private:
  struct Buffer {
    std::string dtype;
    std::int64_t count = 0;
    bool is_resident = true;
    bool is_pinned = false;
  };
  struct Group {
    std::uint32_t size = 1;
    std::uint32_t place = 0;
  };

  template <auto kEntry, auto kCheck = nullptr, typename... Arguments>
  static sk_error* lend(void* context, Arguments... arguments);
  template <auto kEntry, auto kCheck = nullptr, typename... Arguments>
  static sk_error* lend_collective(void* context, Arguments... arguments);
  static sk_error* allocate(void* context, const char* dtype, std::int64_t count,
                            std::uint64_t* buffer);
  static sk_error* split(void* context, std::uint32_t size, std::uint32_t stride,
                         std::uint64_t* group);

  void note_residence(std::uint64_t buffer, std::uint32_t resident);
  void check_rooted(std::uint64_t group, const sk_span* span, std::uint32_t root,
                    std::uint64_t* work);
  void check_uneven(std::uint64_t group, const sk_span* whole, const std::int64_t* counts,
                    std::uint64_t* work);
  void check_exchange(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                      const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work);
  void check_scale(const sk_span* span, double factor);
  void check_add(const sk_span* to, const sk_span* from, double factor);
  void check_quantize(const sk_span* codes, const sk_span* scales, const sk_span* numbers);
  void check_dequantize(const sk_span* numbers, const sk_span* codes, const sk_span* scales);

  const std::string& dtype_of(const sk_span* span, const std::string& use) const;
  void check_floats(const sk_span* span, const std::string& use) const;
  const Group& group_at(std::uint64_t group) const;

  const sk_lender lent_;
  const int rank_;
  const OnMisuse on_misuse_;
  sk_lender table_;
  std::map<std::uint64_t, Buffer> buffers_;
  std::map<std::uint64_t, Group> groups_;
  std::uint64_t collectives_ = 0;
};

bool overlap(const sk_span& a, const sk_span& b);

}  // namespace shardkeep
