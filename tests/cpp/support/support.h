#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "io/file_system.h"
#include "shardkeep/trainer.h"
#include "state/state.h"

namespace shardkeep {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

inline bool is_soak() {
  const char* value = std::getenv("SHARDKEEP_SOAK");
  return value != nullptr && std::string_view(value) == "1";
}

// "address", "thread" or empty.
inline constexpr std::string_view kSanitizer = SHARDKEEP_SANITIZER;  // NOLINT: it may be ""

// How many random cases to try, given how many suit CI's optimized build.
inline int trials(int quick) {
  const int full = is_soak() ? 50 * quick : quick;
  return kSanitizer.empty() ? full : std::max(1, full / 10);
}

// A fixture with an empty directory.
class InDirectory : public ::testing::Test {
 protected:
  InDirectory() { std::filesystem::create_directory(root); }
  ~InDirectory() override { std::filesystem::remove_all(root); }

  FileSystem& files = posix_file_system();
  const Path root = absolute_path(::testing::TempDir()) / ("shardkeep-test-" + random_token(12));
};

// Threads for ranks.
class ThreadGroup {
 public:
  static void run(int ranks, const std::function<void(ThreadGroup&, int rank)>& script) {
    ThreadGroup group(ranks);
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      threads[rank] = std::jthread(script, std::ref(group), rank);
  }

  int ranks() const { return static_cast<int>(cards_.size()); }
  void barrier() { barrier_.arrive_and_wait(); }

  void all_gather(int rank, const void* mine, std::uint64_t bytes, void* all) {
    cards_[rank].assign(static_cast<const char*>(mine), bytes);
    barrier();
    for (const std::string& card : cards_) all = mempcpy(all, card.data(), bytes);
    barrier();
  }

 private:
  explicit ThreadGroup(int ranks) : barrier_(ranks), cards_(ranks) {}

  std::barrier<> barrier_;
  std::vector<std::string> cards_;
};

// The message of the Error that the action throws, or a text that no test expects.
template <typename Action>
std::string message_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "<nothing was thrown>";
}

// Takes over the result of a call to the C API. Empty if that succeeded.
inline std::string text_of(sk_error* error) {
  if (error == nullptr) return "";
  std::string text = sk_error_message(error);
  sk_error_destroy(error);
  return text;
}

// Seeded, so that a failure can be repeated.
class Dice {
 public:
  Dice() = default;
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  bool one_in(std::int64_t count) { return roll(1, count) == 1; }

  std::int64_t roll(std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(engine_);
  }

  Shape shape(std::int64_t least_size = 1) {
    Shape sizes(roll(0, 4));
    for (std::int64_t& size : sizes) size = roll(least_size, 5);
    return sizes;
  }

 private:
  std::mt19937_64 engine_{1};
};

// The row-major positions in `shape` of a box's elements, found the slow way.
inline std::vector<std::int64_t> positions(const Shape& shape, const Box& box) {
  std::vector<std::int64_t> found{0};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t outer : found) {
      for (std::int64_t i = 0; i < box.sizes[d]; ++i) {
        longer.push_back(outer * shape[d] + box.offsets[d] + i);
      }
    }
    found = longer;
  }
  return found;
}

inline std::vector<std::int64_t> counting(std::int64_t first, std::int64_t count) {
  std::vector<std::int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

inline View view_of(std::vector<std::int64_t>& numbers, const Box& box) {
  return View::packed(reinterpret_cast<std::byte*>(numbers.data()), box, sizeof(std::int64_t));
}

}  // namespace shardkeep
