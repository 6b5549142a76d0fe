// Turns what autograd does on one rank into step hooks that come in the same order on all ranks,
// whichever units and parameters each has used. sdk/include/shardkeep/sharding.h documents each
// call.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "strategy/strategy.h"
#include "training/checked_lender.h"
#include "training/own_state.h"
#include "training/step_finder.h"
#include "training/units.h"

namespace shardkeep {

struct ShardingSetup {
  int rank = 0;
  std::vector<std::uint32_t> hosts;  // by rank
  bool tracks_strategy = false;      // as SK_MODEL_TRACKS_STRATEGY
  // All three are optional. The first is for a step in which the strategy has sent nothing between
  // replicas that are meant to stay equal.
  std::function<void()> on_silent_step;
  // Once a step, with the trained masters that every rank has whole, when they must be equal.
  std::function<void(std::int64_t step, const std::vector<Span>& masters)> on_equal_masters;
  CheckedLender::OnMisuse on_misuse;
};

// For one thread at a time.
class Sharding {
 public:
  Sharding(std::shared_ptr<Strategy> strategy, Units units, const sk_lender& lender,
           ShardingSetup setup);

  const std::string& type() const { return type_; }
  const std::vector<sk_placement>& placements() const { return placements_; }
  const Units& units() const { return units_; }
  const std::vector<sk_layout>& layouts() const { return layouts_; }  // by flat
  bool has_state() const;
  const OwnState& state() const { return state_; }
  OwnState& state() { return state_; }
  bool is_accumulating() const;
  sk_activity activity(std::size_t module) const;

  void begin_forward(std::size_t module, std::uint32_t flags);
  void end_forward(std::size_t module);
  void begin_backward(std::size_t module, std::uint32_t flags);
  bool begin_gradient(std::size_t parameter);
  void end_gradient(std::size_t parameter);
  void end_backward(std::size_t module);
  void finish_backward(std::uint8_t* used);
  void discard_gradient(std::size_t parameter) { written_[checked(parameter)] = 0; }
  void begin_step();
  void end_step();
  // Null means all parameters.
  void finish_step(const std::uint64_t* parameters, std::uint64_t count);
  void expect_steps(const std::uint64_t* parameters, std::uint64_t count);
  // After a load. With no steps, the strategy's state starts anew.
  void restore_state(std::int64_t steps);

 private:
  using Hook = decltype(sk_plugin::before_forward);

  struct Progress {
    bool is_open = false;  // it has had before_forward, and not yet after_forward
    int repeats = 0;       // of its forward by this backward, which have not ended
    // By `calls_`, since the last backward: when it first began, if it has, and when it last ended.
    std::uint64_t first_call = 0;
    std::uint64_t last_call = 0;
    bool is_passed_over = false;
    // Its calls since the last backward that have yet to report their inputs' gradients, and
    // whether it has any that never will.
    int awaited_calls = 0;
    bool has_unreported_call = false;
    bool has_reported_call = false;
    bool entered = false;
    std::size_t gradients = 0;
  };

  int ranks() const { return static_cast<int>(setup_.hosts.size()); }
  void place_all(const std::vector<sk_unit>& units);
  void list_state();
  void locate_equal_masters();
  void show_equal_masters() const;
  void find_used(std::uint8_t* used);
  StepFinder::Parameters checked(const std::uint64_t* parameters, std::uint64_t count) const;
  std::size_t checked(std::size_t parameter) const;
  std::size_t block_at(std::size_t module) const;
  void notify(Hook hook, std::int64_t flat = -1, std::int64_t next = -1, std::uint32_t flags = 0);
  void open(std::size_t block, bool prefetches);
  void close(std::size_t block);
  void sweep_forward_to(std::size_t block);
  void enter(std::size_t block);
  void enter_one(std::size_t block);
  bool is_skipped(std::size_t block) const;
  bool is_complete(std::size_t block) const;
  void leave_complete(bool all);
  void zero_unwritten_gradients(std::size_t flat);

  const std::shared_ptr<Strategy> strategy_;
  const ShardingSetup setup_;
  Units units_;
  const sk_lender lender_;
  CheckedLender strategys_lender_;
  const std::string type_;
  std::unique_ptr<sk_training, void (*)(sk_training*)> training_;
  std::vector<sk_layout> layouts_;
  std::vector<sk_placement> placements_;
  std::map<std::size_t, std::size_t> blocks_by_module_;
  bool is_whole_ = true;
  const sk_placement* differing_ = nullptr;  // any whose replicas differ

  OwnState state_;
  StepFinder steps_;
  std::uint64_t collectives_by_last_step_ = 0;
  std::vector<Span> equal_masters_;

  std::vector<Progress> progress_;     // by block
  std::vector<std::uint8_t> written_;  // by parameter, since the last synchronization
  std::vector<bool> seen_;             // likewise, in this backward
  // Forwards that have not ended, by block and in all. A backward may begin and end within one.
  std::vector<int> running_;
  int depth_ = 0;
  std::uint64_t backwards_ = 0;
  std::uint64_t calls_ = 0;
  bool records_ = false;
  bool in_backward_ = false;
  bool synchronizes_ = false;
  bool knows_skips_ = false;  // this backward is of whole forwards since the last
  // The blocks below these have had before_forward in this pass; have not had before_backward; and
  // have not had after_backward.
  std::size_t opened_ = 0;
  std::size_t unentered_ = 0;
  std::size_t unfinished_ = 0;
};

}  // namespace shardkeep
