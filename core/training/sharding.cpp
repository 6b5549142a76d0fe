#include "training/sharding.h"

#include <algorithm>
#include <optional>

#include "base/given.h"
#include "training/layouts.h"

namespace shardkeep {

Sharding::Sharding(std::shared_ptr<Strategy> strategy, Units units, const sk_lender& lender,
                   ShardingSetup setup)
    : strategy_(std::move(strategy)),
      setup_(std::move(setup)),
      units_(std::move(units)),
      lender_(lender),
      strategys_lender_(lender, setup_.rank, setup_.on_misuse),
      type_(own_distributed_type(strategy_->name())),
      training_(nullptr, strategy_->hooks().end_training),
      state_(type_),
      steps_(units_.parameters.size()),
      progress_(units_.blocks.size()),
      written_(units_.parameters.size()),
      seen_(units_.parameters.size()),
      running_(units_.blocks.size()) {
  try {
    const sk_plugin& hooks = strategy_->hooks();
    if (hooks.begin_training == nullptr || hooks.end_training == nullptr ||
        hooks.lay_out == nullptr) {
      throw Error(SK_ERROR_CONFIG,
                  "it only saves and loads, and has no hooks that shard training; choose a "
                  "strategy that has, such as full_shard");
    }
    const UnitDescriptions described(units_);
    auto model = make_sized<sk_model_setup>();
    model.rank = static_cast<std::uint32_t>(setup_.rank);
    model.ranks = static_cast<std::uint32_t>(ranks());
    model.lender = &strategys_lender_.table();
    model.hosts = setup_.hosts.data();
    model.units = described.all().data();
    model.unit_count = described.all().size();
    sk_training* training = nullptr;
    throw_if_failed(hooks.begin_training(strategy_->instance(), &model, &training));
    training_.reset(training);
    place_all(described.all());
    locate_equal_masters();
    if (has_state() && !setup_.tracks_strategy) {
      throw Error(SK_ERROR_CONFIG,
                  "it has state of its own or replicas that differ, which this trainer would not "
                  "save; choose another strategy, or see SK_MODEL_TRACKS_STRATEGY");
    }
  } catch (const Error& error) {
    throw error.within(fmt::format("strategy '{}'", strategy_->name()));
  }
  for (std::size_t block = 0; block < units_.blocks.size(); ++block) {
    blocks_by_module_[units_.blocks[block].module] = block;
  }
}

// A unit's one owner has all of it, yet it is sharded. So the ranks agree on which units are cut,
// and with a last flag on whether any of them has failed.
void Sharding::place_all(const std::vector<sk_unit>& units) {
  std::vector<std::uint8_t> flags(units.size() + 1);
  std::optional<Error> failure;
  try {
    for (std::size_t flat = 0; flat < units.size(); ++flat) {
      sk_layout& layout = layouts_.emplace_back(make_sized<sk_layout>());
      throw_if_failed(strategy_->hooks().lay_out(training_.get(), &units[flat], &layout));
      adopt_layout(layout, flat, units_);
      layout.offsets = nullptr;
      const bool has_all = layout.begin == 0 && layout.masters.count == layout.weights.count;
      flags[flat] = has_all ? 0 : 1;
    }
    list_state();
  } catch (const Error& error) {
    failure = error;
    flags.back() = 1;
  }
  // A trainer that makes no backward needs no `any`.
  if (ranks() > 1 && lender_.any != nullptr) {
    throw_if_failed(lender_.any(lender_.context, flags.data(), flags.size()));
  }
  if (flags.back() != 0) {
    throw failure.value_or(Error(
        SK_ERROR_PLUGIN, "it could not lay the model out on another rank; see that rank's error"));
  }
  placements_ = place_parameters(units_, layouts_, flags, setup_.rank, ranks());
  for (const sk_placement& placement : placements_) {
    is_whole_ = is_whole_ && placement.is_whole != 0;
    if ((placement.flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0) differing_ = &placement;
  }
  state_.note_layout(placements_, ranks());
}

void Sharding::list_state() {
  if (strategy_->hooks().list_state == nullptr) return;
  const sk_own_state* first = nullptr;
  std::uint64_t count = 0;
  throw_if_failed(strategy_->hooks().list_state(training_.get(), &first, &count));
  state_.adopt(read_given_array(first, count), units_, strategys_lender_);
}

// A save itself compares the replicas of a shard.
void Sharding::locate_equal_masters() {
  if (!setup_.on_equal_masters || lender_.locate == nullptr || differing_ != nullptr) return;
  for (std::size_t i = 0; i < placements_.size(); ++i) {
    const sk_span& masters = placements_[i].masters;
    const Flat& flat = units_.flats[units_.parameters[i].flat];
    if (placements_[i].is_whole == 0 || !flat.trainable || masters.count == 0) continue;
    void* data = nullptr;
    std::uint32_t device = SK_HOST;
    throw_if_failed(lender_.locate(lender_.context, &masters, &data, &device));
    const std::uint64_t bytes = masters.count * find_dtype(flat.master_dtype)->bytes;
    equal_masters_.push_back({static_cast<const std::byte*>(data), bytes, Device::find(device)});
  }
}

void Sharding::show_equal_masters() const {
  if (!equal_masters_.empty()) setup_.on_equal_masters(state_.steps(), equal_masters_);
}

bool Sharding::has_state() const {
  const sk_plugin& hooks = strategy_->hooks();
  return hooks.list_state != nullptr || hooks.finish_step != nullptr || differing_ != nullptr;
}

bool Sharding::is_accumulating() const {
  return std::count(written_.begin(), written_.end(), 1) > 0;
}

sk_activity Sharding::activity(std::size_t module) const {
  const std::size_t block = block_at(module);
  return {sizeof(sk_activity), in_backward_ ? 1U : 0U, backwards_,
          static_cast<std::uint64_t>(depth_),
          static_cast<std::uint64_t>(running_[block] + progress_[block].repeats)};
}

void Sharding::begin_forward(std::size_t module, std::uint32_t flags) {
  const std::size_t block = block_at(module);
  if (in_backward_) {
    ++progress_[block].repeats;
    return enter(block);
  }
  if (depth_++ == 0) {
    records_ = (flags & SK_FORWARD_RECORDS) != 0;
    // A unit that is called on its own has no pass through the model around it.
    opened_ = block == 0 ? 0 : progress_.size();
  }
  Progress& progress = progress_[block];
  ++running_[block];
  if (progress.first_call == 0) progress.first_call = ++calls_;
  if (records_) {
    // A call that is not recorded may be repeated by the backward, which then reports it.
    const bool reports =
        (flags & SK_FORWARD_INPUT_GRADIENTS) != 0 || (flags & SK_FORWARD_RECORDS) == 0;
    progress.awaited_calls += reports ? 1 : 0;
    progress.has_unreported_call = progress.has_unreported_call || !reports;
  }
  sweep_forward_to(is_whole_ ? progress_.size() - 1 : block);
  if (!progress.is_open) open(block, false);
}

void Sharding::end_forward(std::size_t module) {
  const std::size_t block = block_at(module);
  if (progress_[block].repeats > 0) {
    --progress_[block].repeats;
    return;
  }
  if (running_[block] == 0) return;
  --depth_;
  --running_[block];
  if (in_backward_) return;  // one that it made has failed
  progress_[block].last_call = calls_;
  if (running_[block] == 0) close(block);
  if (depth_ > 0) return;
  // Other ranks may have run what this one has skipped.
  for (std::size_t skipped = 0; skipped < progress_.size(); ++skipped) {
    sweep_forward_to(skipped);
    close(skipped);
  }
  notify(strategy_->hooks().after_pass);
}

void Sharding::sweep_forward_to(std::size_t block) {
  while (opened_ <= block) open(opened_++, true);
}

void Sharding::open(std::size_t block, bool prefetches) {
  progress_[block].is_open = true;
  for (const std::size_t flat : units_.blocks[block].flats) {
    const auto next = static_cast<std::int64_t>(flat + 1);
    const bool has_next = prefetches && next < std::ssize(units_.flats);
    notify(strategy_->hooks().before_forward, next - 1, has_next ? next : -1);
  }
}

void Sharding::close(std::size_t block) {
  if (!std::exchange(progress_[block].is_open, false)) return;
  for (const std::size_t flat : units_.blocks[block].flats) {
    notify(strategy_->hooks().after_forward, static_cast<std::int64_t>(flat));
  }
}

void Sharding::begin_backward(std::size_t module, std::uint32_t flags) {
  const std::size_t block = block_at(module);
  if (!std::exchange(in_backward_, true)) {
    synchronizes_ = (flags & SK_BACKWARD_SYNCHRONIZES) != 0;
    unentered_ = unfinished_ = progress_.size();
    knows_skips_ = progress_[0].awaited_calls > 0 || progress_[0].has_unreported_call;
  }
  knows_skips_ = knows_skips_ && (flags & SK_BACKWARD_OF_OLD_FORWARD) == 0;
  if ((flags & SK_BACKWARD_OF_OLD_FORWARD) != 0 && block >= unfinished_ && !is_whole_) {
    throw Error(SK_ERROR_CALL,
                "this backward goes through forwards from before and after the last one, and the "
                "weights for the older are freed by now; give each of them a backward of its own");
  }
  for (std::size_t above = block + 1; above < unentered_; ++above) {
    Progress& other = progress_[above];
    other.is_passed_over = (flags & SK_BACKWARD_IN_REVERSE) != 0 && !other.entered &&
                           other.first_call > progress_[block].last_call;
  }
  enter(block);
}

// An enclosing block is reached before those in it, and so is out of turn.
void Sharding::enter(std::size_t block) {
  const std::size_t last = is_whole_ ? 0 : block;
  while ((is_whole_ || !units_.blocks[block].encloses) && unentered_ > last) {
    enter_one(--unentered_);
    if (is_skipped(unentered_)) leave_complete(false);
  }
  enter_one(block);
}

void Sharding::enter_one(std::size_t block) {
  if (std::exchange(progress_[block].entered, true)) return;
  const Block& entered = units_.blocks[block];
  for (auto flat = entered.flats.rbegin(); flat != entered.flats.rend(); ++flat) {
    auto next = entered.encloses ? -1 : static_cast<std::int64_t>(*flat) - 1;
    while (next >= 0 && units_.blocks[units_.flats[next].block].encloses) --next;
    notify(strategy_->hooks().before_backward, static_cast<std::int64_t>(*flat), next);
  }
}

bool Sharding::begin_gradient(std::size_t parameter) {
  const PackedParameter& packed = units_.parameters[checked(parameter)];
  const std::size_t block = units_.flats[packed.flat].block;
  if (!in_backward_ || !progress_[block].entered || block >= unfinished_) {
    throw Error(SK_ERROR_CALL,
                "{} got a gradient outside its unit's backward. A unit's forward must return all "
                "that the loss uses of it; choose a module around it as the unit",
                packed.name);
  }
  return std::exchange(written_[parameter], 1) != 0;
}

void Sharding::end_gradient(std::size_t parameter) {
  if (!seen_[checked(parameter)])
    ++progress_[units_.flats[units_.parameters[parameter].flat].block].gradients;
  seen_[parameter] = true;
  leave_complete(false);
}

void Sharding::end_backward(std::size_t module) {
  Progress& progress = progress_[block_at(module)];
  if (!in_backward_) return;
  progress.has_reported_call = true;
  --progress.awaited_calls;
  leave_complete(false);
}

// It is reduced at the place where the ranks that used it do that. Their gathers and reductions
// then come in one order, which NCCL needs of two groups.
bool Sharding::is_skipped(std::size_t block) const {
  const Progress& progress = progress_[block];
  return knows_skips_ && !is_whole_ && (progress.first_call == 0 || progress.is_passed_over);
}

// Its gradients may all be in while a frozen layer before them still needs its weights, even in a
// call that seems to have no input with a gradient: prefix tuning hides one in a cache.
bool Sharding::is_complete(std::size_t block) const {
  if (is_skipped(block)) return true;
  const Progress& progress = progress_[block];
  std::size_t trainable = 0;
  bool has_frozen = false;
  for (const std::size_t flat : units_.blocks[block].flats) {
    has_frozen = has_frozen || !units_.flats[flat].trainable;
    trainable += units_.flats[flat].trainable ? units_.flats[flat].parameters.size() : 0;
  }
  const bool has_all = progress.gradients == trainable;
  if (is_whole_) return has_all;
  if (progress.awaited_calls != 0) return false;
  return progress.has_unreported_call ? has_all && !has_frozen : progress.has_reported_call;
}

void Sharding::leave_complete(bool all) {
  while (unfinished_ > 0 && (all || is_complete(unfinished_ - 1))) {
    const std::size_t block = --unfinished_;
    while (unentered_ > block) enter_one(--unentered_);
    const std::vector<std::size_t>& flats = units_.blocks[block].flats;
    for (auto flat = flats.rbegin(); flat != flats.rend(); ++flat) {
      if (synchronizes_ && units_.flats[*flat].trainable) zero_unwritten_gradients(*flat);
      notify(strategy_->hooks().after_backward, static_cast<std::int64_t>(*flat));
    }
  }
}

void Sharding::zero_unwritten_gradients(std::size_t flat) {
  const auto zero = [&](const sk_span& span) {
    throw_if_failed(lender_.copy(lender_.context, &span, nullptr));
  };
  for (const std::size_t parameter : units_.flats[flat].parameters) {
    if (written_[parameter] == 0) zero(placements_[parameter].gradients);
  }
  // An exact sum keeps the elements apart, but a block's scale would take in what the padding has.
  if (layouts_[flat].gradient_tolerance == 0) return;
  std::ranges::for_each(find_padding(units_, flat, layouts_[flat].gradients), zero);
}

void Sharding::finish_backward(std::uint8_t* used) {
  if (!in_backward_) return;
  if (used != nullptr) leave_complete(true);
  synchronizes_ = synchronizes_ && used != nullptr;
  notify(strategy_->hooks().after_pass);
  if (synchronizes_) {
    find_used(used);
    steps_.note_gradients();
  }
  if (synchronizes_ || used == nullptr) std::fill(written_.begin(), written_.end(), 0);
  in_backward_ = synchronizes_ = false;
  ++backwards_;
  std::fill(progress_.begin(), progress_.end(), Progress());
  std::fill(seen_.begin(), seen_.end(), false);
  if (used == nullptr) end_step();
}

// Replicas that differ each have a row of flags. One of a single rank needs none, but all ranks
// must still meet in every step, or they could not be saved at the step of the one that calls.
void Sharding::find_used(std::uint8_t* used) {
  const std::size_t rows = differing_ != nullptr ? differing_->replicas : 1;
  const bool is_alone = differing_ != nullptr && differing_->averaged_ranks == 1;
  std::vector<std::uint8_t> flags(is_alone ? 1 : rows * written_.size());
  std::uint8_t* own = written_.data();
  if (!is_alone) {
    own = flags.data() + (differing_ != nullptr ? differing_->replica * written_.size() : 0);
    std::ranges::copy(written_, own);
  }
  throw_if_failed(lender_.any(lender_.context, flags.data(), flags.size()));
  std::copy_n(own, written_.size(), used);
}

void Sharding::begin_step() {
  if (is_accumulating()) {
    throw Error(SK_ERROR_CALL,
                "the last backward before this step did not synchronize, so the step would miss "
                "its gradients; make that one outside no_sync()");
  }
  const sk_plugin& hooks = strategy_->hooks();
  if (!steps_.is_within_step()) {
    if (state_.steps() == 0) notify(hooks.reset_state);
    // Not after the step, since a script may let the ranks step apart and then bring them together.
    if (hooks.finish_step == nullptr) show_equal_masters();
  }
  notify(hooks.before_step);
}

void Sharding::end_step() { notify(strategy_->hooks().after_step); }

void Sharding::finish_step(const std::uint64_t* parameters, std::uint64_t count) {
  const int ended = steps_.note_stepped(checked(parameters, count));
  for (int step = 0; step < ended; ++step) {
    state_.set_steps(state_.steps() + 1);
    notify(strategy_->hooks().finish_step);
  }
  if (ended == 0) return end_step();
  if (strategy_->hooks().finish_step != nullptr) show_equal_masters();
  const std::uint64_t collectives = strategys_lender_.collectives();
  const bool was_silent = std::exchange(collectives_by_last_step_, collectives) == collectives;
  if (was_silent && differing_ == nullptr && setup_.on_silent_step) setup_.on_silent_step();
  const bool drops = !steps_.is_within_step() && !is_accumulating();
  notify(strategy_->hooks().after_step, -1, -1, drops ? SK_EVENT_DROPS_GRADIENTS : 0);
}

void Sharding::expect_steps(const std::uint64_t* parameters, std::uint64_t count) {
  steps_.expect(checked(parameters, count));
}

void Sharding::restore_state(std::int64_t steps) {
  state_.set_steps(steps);
  steps_.restart();
}

StepFinder::Parameters Sharding::checked(const std::uint64_t* parameters,
                                         std::uint64_t count) const {
  StepFinder::Parameters all(parameters != nullptr ? count : placements_.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    all[i] = parameters != nullptr ? checked(parameters[i]) : i;
  }
  return all;
}

std::size_t Sharding::checked(std::size_t parameter) const {
  if (parameter < units_.parameters.size()) return parameter;
  throw Error(SK_ERROR_CALL, "the model has no parameter {}; give its place in sk_model",
              parameter);
}

std::size_t Sharding::block_at(std::size_t module) const {
  const auto found = blocks_by_module_.find(module);
  if (found == blocks_by_module_.end())
    throw Error(SK_ERROR_CALL, "module {} is not a unit; give a placement's unit", module);
  return found->second;
}

void Sharding::notify(Hook hook, std::int64_t flat, std::int64_t next, std::uint32_t flags) {
  if (hook == nullptr) return;
  auto event = make_sized<sk_event>();
  event.unit = flat;
  event.next = next;
  event.step = state_.steps();
  event.flags = flags | (records_ ? SK_EVENT_RECORDS : 0) | (in_backward_ ? SK_EVENT_BACKWARD : 0) |
                (synchronizes_ ? SK_EVENT_SYNCHRONIZES : 0);
  try {
    throw_if_failed(hook(training_.get(), &event));
  } catch (const Error& error) {
    throw error.within(fmt::format("strategy '{}'", strategy_->name()));
  }
}

}  // namespace shardkeep
