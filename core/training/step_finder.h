// Tells where a training step ends, though a model may have several optimizers, one may run within
// another, and some parameters may have none.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace shardkeep {

class StepFinder {
 public:
  using Parameters = std::vector<std::size_t>;

  explicit StepFinder(std::size_t parameters) : expected_(parameters), stepped_(parameters) {}

  // Some of a step's optimizers have run, and others have yet to.
  bool is_within_step() const { return std::ranges::count(stepped_, true) > 0; }

  void expect(const Parameters& parameters) {
    for (const std::size_t i : parameters) expected_[i] = true;
  }

  void note_gradients() { has_new_gradients_ = true; }

  // Returns how many steps have ended by now. That is two if an optimizer was awaited in vain.
  int note_stepped(const Parameters& parameters) {
    const bool follows_backward = std::exchange(has_new_gradients_, false);
    int ended = 0;
    if (follows_backward && std::ranges::any_of(parameters, [&](auto i) { return stepped_[i]; })) {
      expected_ = stepped_;
      ended += end_step();
    }
    expect(parameters);
    if (!follows_backward && !is_within_step()) return 0;
    for (const std::size_t i : parameters) stepped_[i] = true;
    return ended + (stepped_ == expected_ ? end_step() : 0);
  }

  // After a load.
  void restart() {
    has_new_gradients_ = false;
    end_step();
  }

 private:
  int end_step() {
    stepped_.assign(stepped_.size(), false);
    return 1;
  }

  std::vector<bool> expected_;  // by parameter: it has an optimizer
  std::vector<bool> stepped_;   // in the step under way
  bool has_new_gradients_ = false;
};

}  // namespace shardkeep
