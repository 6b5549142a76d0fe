#include "suite.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "shardkeep/lender.hpp"

namespace shardkeep::lender_suite {
namespace {

using Floats = std::vector<float>;
using Counts = LentCalls::Counts;
using Copy = void (*)(void*, const void*, std::size_t);

struct Members {
  LentCalls::Group group;
  int size;
  int stride;
};

Floats filled(std::int64_t count, const std::function<float(std::int64_t)>& value) {
  Floats numbers(count);
  for (std::int64_t i = 0; i < count; ++i) numbers[i] = value(i);
  return numbers;
}

// Small and whole, so that every dtype holds it and its sums exactly.
float given_by(int rank, std::int64_t at) {
  return static_cast<float>((7 * rank + 3 * at) % 23 - 11);
}

class Suite {
 public:
  Suite(const sk_lender* table, int rank, int ranks, Copy copy)
      : table_(*table), lender_(table), rank_(rank), ranks_(ranks), copy_(copy) {}

  std::string run() {
    std::vector<Members> groups{{lender_.split(ranks_), ranks_, 1}, {lender_.split(1), 1, 1}};
    if (ranks_ % 2 == 0) groups.push_back({lender_.split(ranks_ / 2, 2), ranks_ / 2, 2});
    for (const char* dtype : {"F32", "BF16", "F16", "F64", "I8"}) {
      dtype_ = dtype;
      check_memory();
      for (const Members& members : groups) {
        members_ = members;
        // The last is longer than the segments that Gloo sends.
        for (const std::int64_t count : {1, 5, dtype_ == "F32" ? 300'001 : 2}) check_even(count);
        check_rooted(0);
        check_uneven();
      }
      if (dtype_ == "I8") continue;
      check_arithmetic();
      check_quantizing();
    }
    check_any();
    return failures_;
  }

 private:
  int place() const { return rank_ / members_.stride % members_.size; }
  int rank_at(std::int64_t other) const {
    return rank_ + (static_cast<int>(other) - place()) * members_.stride;
  }

  float sum_at(std::int64_t at) const {
    float sum = 0;
    for (int other = 0; other < members_.size; ++other) sum += given_by(rank_at(other), at);
    return sum;
  }

  void transfer(const sk_span& span, Floats& host, bool writes) const {
    void* data = nullptr;
    std::uint32_t device = 0;
    if (host.empty()) return;
    if (sk_error* error = table_.locate(table_.context, &span, &data, &device)) {
      throw LenderFailure{error};
    }
    void* to = writes ? data : host.data();
    const void* from = writes ? host.data() : data;
    const std::size_t bytes = host.size() * sizeof(float);
    copy_ != nullptr ? copy_(to, from, bytes) : void(std::memcpy(to, from, bytes));
  }

  // It lies between two others, which `expect` finds unchanged.
  sk_span make(Floats numbers, const std::string& dtype = "") const {
    numbers.insert(numbers.begin(), kGuard);
    numbers.push_back(kGuard);
    const sk_span staged = lender_.allocate("F32", std::ssize(numbers));
    transfer(staged, numbers, true);
    const sk_span made = lender_.allocate((dtype.empty() ? dtype_ : dtype).c_str(), staged.count);
    lender_.copy(made, staged);
    lender_.free(staged);
    return {made.buffer, 1, made.count - 2};
  }

  sk_span make_own(std::int64_t count) const {
    return make(filled(count, [&](auto at) { return given_by(rank_, at); }));
  }

  Floats read(const sk_span& span) const {
    const sk_span staged = lender_.allocate("F32", span.count);
    lender_.copy(staged, span);
    Floats numbers(span.count);
    transfer(staged, numbers, false);
    lender_.free(staged);
    return numbers;
  }

  void require(bool holds, const std::string& what) {
    if (holds) return;
    failures_ += what + " (" + dtype_ + ", group of " + std::to_string(members_.size) + ")\n";
  }

  void expect(const std::string& what, const sk_span& made, Floats expected, float tolerance = 0) {
    expected.insert(expected.begin(), kGuard);
    expected.push_back(kGuard);
    const auto is_near = [&](float a, float b) { return std::abs(a - b) <= tolerance; };
    require(std::ranges::equal(read({made.buffer, 0, made.count + 2}), expected, is_near), what);
  }

  void check_memory() {
    const sk_span fresh = lender_.allocate(dtype_.c_str(), 4);
    require(read(fresh) == Floats(4), "a new buffer");
    const sk_span span = make({1, 2, 3, 4});
    lender_.zero({span.buffer, 2, 2});
    expect("zeroing", span, {1, 0, 0, 4});
    lender_.free(fresh);
    lender_.make_resident(fresh);
    lender_.copy(fresh, span);
    require(read(fresh) == Floats{1, 0, 0, 4}, "a buffer that is resident again");
  }

  void check_even(std::int64_t count) {
    const LentCalls::Group group = members_.group;
    const std::int64_t all = count * members_.size;
    const Floats own_sums = filled(count, [&](auto at) { return sum_at(place() * count + at); });
    const sk_span summed = make_own(all);
    const sk_span gathered = make_own(all);
    const sk_span part = make(Floats(count));
    const sk_span in_place = make_own(all);
    const sk_span exchanged = make(Floats(all));
    const sk_span own = equal_part(in_place, place(), members_.size);
    // All at once, and waited for in another order.
    const std::vector works{lender_.all_reduce(group, summed), lender_.all_gather(group, gathered),
                            lender_.reduce_scatter(group, part, make_own(all)),
                            lender_.reduce_scatter(group, own, in_place),
                            lender_.all_to_all(group, exchanged, make_own(all))};
    while (!lender_.is_done(works[0])) std::this_thread::sleep_for(std::chrono::microseconds(100));
    std::for_each(works.rbegin(), works.rend(), [&](auto work) { lender_.wait(work); });
    expect("all_reduce", summed, filled(all, [&](auto at) { return sum_at(at); }));
    expect("all_gather", gathered,
           filled(all, [&](auto at) { return given_by(rank_at(at / count), at); }));
    expect("reduce_scatter", part, own_sums);
    require(read(own) == own_sums, "reduce_scatter in place");
    expect("all_to_all", exchanged, filled(all, [&](auto at) {
             return given_by(rank_at(at / count), place() * count + at % count);
           }));
    check_rooted(count);
  }

  void check_rooted(std::int64_t count) {
    for (const int root : {0, members_.size - 1}) {
      const sk_span sent = make_own(count);
      const sk_span summed = make_own(count);
      lender_.wait(lender_.broadcast(members_.group, sent, root));
      lender_.wait(lender_.reduce(members_.group, summed, root));
      expect("broadcast", sent,
             filled(count, [&](auto at) { return given_by(rank_at(root), at); }));
      if (place() == root)
        expect("reduce", summed, filled(count, [&](auto at) { return sum_at(at); }));
    }
  }

  void check_uneven() {
    // The first place of several has nothing for itself, nor anything to gather.
    const auto count_of = [&](int from, int to) {
      return members_.size == 1 ? 2 : (3 * from + to) % 5;
    };
    Counts parts;
    Counts sent;
    Floats gathered;
    Floats received;
    for (int other = 0; other < members_.size; ++other) {
      parts.push_back(count_of(other, 0));
      sent.push_back(count_of(place(), other));
      for (int i = 0; i < parts.back(); ++i)
        gathered.push_back(given_by(rank_at(other), std::ssize(gathered)));
    }
    Counts wanted;
    for (int other = 0; other < members_.size; ++other) {
      int first = 0;
      for (int earlier = 0; earlier < place(); ++earlier) first += count_of(other, earlier);
      wanted.push_back(count_of(other, place()));
      for (int i = 0; i < wanted.back(); ++i)
        received.push_back(given_by(rank_at(other), first + i));
    }
    const sk_span whole = make_own(std::ssize(gathered));
    lender_.wait(lender_.all_gather(members_.group, whole, parts));
    expect("all_gather_uneven", whole, gathered);

    const sk_span to = make(Floats(received.size()));
    const sk_span from = make_own(std::reduce(sent.begin(), sent.end()));
    lender_.wait(lender_.all_to_all(members_.group, to, wanted, from, sent));
    expect("an uneven all_to_all", to, received);

    const Counts none(members_.size);
    lender_.wait(lender_.all_gather(members_.group, make({}), none));
    lender_.wait(lender_.all_to_all(members_.group, make({}), none, make({}), none));
  }

  void check_arithmetic() {
    const sk_span span = make({1, -2, 8});
    lender_.scale(span, -0.5);
    expect("scale", span, {-0.5, 1, -4});
    for (const char* other : {"F32", "BF16", "F16", "F64"}) {
      lender_.add(span, make({2, 4, -8}, other), 0.25);
    }
    expect("add", span, {1.5, 5, -12});
    // 16 bits cannot hold this factor, and with it rounded to 1 the sum would be 0.
    const sk_span difference = make({-4096});
    lender_.add(difference, make({4096}), 1 + 1. / 4096);
    expect("add at full width", difference, {1});
    lender_.scale(make({}), 2);
    lender_.add(make({}), make({}));
  }

  void check_quantizing() {
    const sk_span codes = make(Floats(12), "I8");
    const sk_span scales = make(Floats(3), "F32");
    lender_.quantize(codes, scales, make({127, -63.5, 0.25, 2.5, 0, 0, 0, 0, -254, 3, 100, 5}));
    expect("codes, with ties to even", codes, {127, -64, 0, 2, 0, 0, 0, 0, -127, 2, 50, 2});
    expect("scales", scales, {1, 0, 2}, 1e-6F);
    const sk_span back = make(Floats(12));
    lender_.dequantize(back, codes, scales);
    expect("dequantize", back, {127, -64, 0, 2, 0, 0, 0, 0, -254, 4, 100, 4}, 1e-4F);

    lender_.quantize(codes, scales, make({1, INFINITY, 2, 3, 4, 5, NAN, 6, 1, 1, 1, 1}));
    lender_.dequantize(back, codes, scales);
    const Floats found = read(back);
    require(!std::isfinite(found[1]) && !std::isfinite(found[6]) && std::abs(found[8] - 1) < 1e-6,
            "an overflow stays one, in its own block");

    constexpr std::int64_t kBlock = 96;
    const sk_span waves = make(filled(5 * kBlock, [](auto at) { return std::sin(float(at)); }));
    const Floats before = read(waves);
    const sk_span long_codes = make(Floats(waves.count), "I8");
    const sk_span long_scales = make(Floats(5), "F32");
    lender_.quantize(long_codes, long_scales, waves);
    lender_.dequantize(waves, long_codes, long_scales);
    expect("a round trip", waves, before,
           0.5F / 127 + (dtype_.ends_with("16") ? 1.F / 512 : 1e-6F));
    lender_.quantize(make({}, "I8"), make({}, "F32"), make({}));
    lender_.dequantize(make({}), make({}, "I8"), make({}, "F32"));
  }

  void check_any() {
    std::vector<std::uint8_t> flags(ranks_ + 1);
    flags[rank_] = 1;
    lender_.any(flags);
    require(std::ranges::count(flags, 1) == ranks_ && flags.back() == 0, "any");
  }

  static constexpr float kGuard = 99;

  const sk_lender table_;
  const LentCalls lender_;
  const int rank_;
  const int ranks_;
  const Copy copy_;
  std::string dtype_;
  Members members_{};
  std::string failures_;
};

}  // namespace
}  // namespace shardkeep::lender_suite

sk_error* run_lender_suite(const sk_lender* lender, int rank, int ranks,
                           void (*copy)(void*, const void*, std::size_t), char* failures,
                           std::size_t room) {
  try {
    const std::string found = shardkeep::lender_suite::Suite(lender, rank, ranks, copy).run();
    std::snprintf(failures, room, "%s", found.c_str());
    return nullptr;
  } catch (const shardkeep::LenderFailure& failure) {
    return failure.error;
  }
}
