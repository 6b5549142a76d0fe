#include "cli/conformance/toy_trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {
namespace {

enum Module : std::size_t { kRoot, kFirst, kFrozen, kOuter, kInner, kTiny, kLast };

constexpr float kLearningRate = 0.25F;
// Of gradients of about 1, since the ranks' may be summed in any order. Also what the arithmetic of
// a lossy strategy may add to its tolerance.
constexpr float kRounding = 1e-5F;

void add_scaled(Numbers& sums, const Numbers& added, float factor) {
  if (sums.empty()) sums.resize(added.size());
  for (std::size_t i = 0; i < added.size(); ++i) sums[i] += factor * added[i];
}

std::string beyond(const std::string& worst, double tolerance) {
  if (tolerance == 0) return worst + "; a lossy strategy must declare its tolerance";
  return fmt::format("{}, which is beyond its tolerance of {:.2g}", worst, tolerance);
}

}  // namespace

ToyModel toy_model(const TrainingOptions& training_options) {
  return {.parents = {kRoot, kRoot, kRoot, kRoot, kOuter, kRoot, kRoot},
          .parameters = {{"embedding", {5, 3}, kRoot},
                         {"scale", {}, kRoot},
                         {"first.weight", {7, 5}, kFirst},
                         {"first.frozen", {5}, kFirst, false},
                         {"frozen.weight", {11}, kFrozen, false},
                         {"outer.weight", {4, 3}, kOuter},
                         {"outer.inner.bias", {3}, kInner},
                         {"outer.inner.weight", {17, 19}, kInner},
                         {"tiny.weight", {1}, kTiny},
                         {"tiny.nothing", {0}, kTiny, false},
                         {"last.weight", {3, 2, 3}, kLast},
                         {"last.unused", {5}, kLast}},
          .compute_dtype = training_options.compute_dtype};
}

ToyTrainer::ToyTrainer(const ShardedRank& self, const TrainingOptions& training_options)
    : self_(self),
      training_options_(training_options),
      model_(toy_model(training_options)),
      placements_(self.sharding.placements()),
      reference_(self.job.references[self.rank]) {
  reference_.clear();
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    is_whole_ = is_whole_ && placements_[p].is_whole != 0;
    replicas_differ_ |= (placements_[p].flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0;
    Numbers& weights = reference_.emplace_back(element_count(model_.parameters[p].shape));
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = scatter(p, i, 0, 0);
  }
  for (const sk_layout& layout : self.sharding.layouts()) {
    errors_.is_tolerated |= layout.weight_tolerance > 0 || layout.gradient_tolerance > 0;
  }
  write_masters();
  if (replicas_differ_) self_.job.meet();
}

void ToyTrainer::step() {
  const Activity activity(fmt::format("step {}", steps_ + 1));
  const std::vector<Parameters> none(self_.ranks, Parameters(reference_.size()));
  std::vector<Parameters> unsynchronized = none;
  std::vector<Parameters> synchronized;
  std::vector<Parameters> of_step = none;
  batch_ = steps_ * static_cast<int>(training_options_.synchronizes.size());
  for (const bool synchronizes : training_options_.synchronizes) {
    if (training_options_.evaluates) evaluate(steps_ % 2 == 1);
    ++batch_;
    add_reference_gradients(unsynchronized);
    add_reference_gradients(of_step);
    forward(kRoot, SK_FORWARD_RECORDS);
    backward(kRoot, synchronizes, true);
    std::vector<std::uint8_t> used(reference_.size());
    self_.sharding.finish_backward(used.data());
    if (!synchronizes) continue;
    synchronized = std::exchange(unsynchronized, none);
    check_master_gradients(synchronized);
  }
  self_.sharding.begin_step();
  check_master_gradients(synchronized);
  check_masters();
  // The reference's own step, so that weights can be compared exactly however gradients round.
  const Parameters gradients = mean_of(of_step, false).gradients;
  for (std::size_t p = 0; p < gradients.size(); ++p) {
    add_scaled(reference_[p], gradients[p], -kLearningRate);
  }
  write_masters();
  finish_step();
}

void ToyTrainer::finish_step() {
  const std::vector<Bytes> now = read_own_state(self_);
  for (std::size_t i = 0; i < state_.size(); ++i) {
    if (now[i] == state_[i]) continue;
    fail_check("its state {} has changed outside finish_step, where a save may be reading it",
               self_.sharding.state().parts()[i].key);
  }
  self_.sharding.finish_step(nullptr, 0);
  state_ = read_own_state(self_);
  ++steps_;
  if (self_.strategy.hooks().finish_step != nullptr) follow_masters();
  if (self_.sharding.has_state()) self_.job.meet();
}

void ToyTrainer::follow_masters() {
  self_.job.meet();
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    const std::string use = "the master of " + model_.parameters[p].name;
    std::vector<int> holders(reference_[p].size(), -1);
    for (int rank = 0; rank < self_.ranks; ++rank) {
      if (!is_in_replica(rank) && model_.parameters[p].trainable) continue;
      const ShardedRank other = self_.job.rank_at(rank);
      const sk_placement& placement = other.sharding.placements()[p];
      std::int64_t at = placement.flat_begin;
      for (const float master : other.memory.read(placement.masters, use)) {
        if (!std::isfinite(master)) fail_check("finish_step has made {} {}", use, master);
        if (holders[at] >= 0 && master != reference_[p][at]) {
          fail_check("{} differs between ranks {} and {}, but it has not declared that they may",
                     use, holders[at], rank);
        }
        holders[at] = rank;
        reference_[p][at++] = master;
      }
    }
  }
}

void ToyTrainer::evaluate(bool records) {
  const Activity activity("in an evaluation");
  forward(kRoot, records ? SK_FORWARD_RECORDS : 0);
  check_masters();
}

void ToyTrainer::restore(HeldState& held, const Parameters& weights, int steps) {
  held.put_back(self_);
  self_.sharding.end_step();
  self_.sharding.restore_state(steps);
  state_ = steps > 0 ? read_own_state(self_) : std::vector<Bytes>();
  reference_ = weights;
  steps_ = steps;
  check_masters();
  if (replicas_differ_) self_.job.meet();
}

// Within the magnitude, and unlike its neighbours along each argument.
float ToyTrainer::scatter(std::size_t parameter, std::size_t element, int rank, int batch) const {
  const double angle =
      static_cast<double>(1 + 7 * parameter + 13 * element) + 29 * rank + 53 * batch;
  return training_options_.magnitude * static_cast<float>(std::sin(angle));
}

int ToyTrainer::calls_of(std::size_t module, int rank, int batch) const {
  if (training_options_.repeats_a_unit && module == kFirst) return 2;
  if (!training_options_.skips_units || module == kRoot) return 1;
  // Each rank leaves out another unit, and moves on by one with each batch.
  const std::size_t skipped = 1 + (2 * rank + batch) % (model_.parents.size() - 1);
  return module == skipped || model_.parents[module] == skipped ? 0 : 1;
}

int ToyTrainer::uses_of(std::size_t parameter, int rank, int batch) const {
  const ToyParameter& used = model_.parameters[parameter];
  return used.trainable && !used.name.ends_with("unused") ? calls_of(used.module, rank, batch) : 0;
}

bool ToyTrainer::is_in_replica(int rank) const {
  return self_.job.replica_of(rank) == self_.job.replica_of(self_.rank);
}

Numbers ToyTrainer::compute_weights(std::size_t parameter, int rank) const {
  Numbers weights = self_.job.references[is_in_replica(rank) ? self_.rank : rank][parameter];
  for (float& weight : weights) weight = round_to(training_options_.compute_dtype, weight);
  return weights;
}

// Of the exact weights, so that an error in those is not counted twice.
Numbers ToyTrainer::gradient_of(std::size_t parameter, int rank) const {
  const auto uses = static_cast<float>(uses_of(parameter, rank, batch_));
  Numbers gradient = compute_weights(parameter, rank);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = uses * (gradient[i] - scatter(parameter, i, rank, batch_));
  }
  return gradient;
}

void ToyTrainer::add_reference_gradients(std::vector<Parameters>& by_rank) const {
  for (int rank = 0; rank < self_.ranks; ++rank) {
    for (std::size_t p = 0; p < placements_.size(); ++p) {
      if (uses_of(p, rank, batch_) > 0) add_scaled(by_rank[rank][p], gradient_of(p, rank), 1);
    }
  }
}

ToyTrainer::Mean ToyTrainer::mean_of(const std::vector<Parameters>& by_rank,
                                     bool of_all_ranks) const {
  const int ranks = of_all_ranks ? self_.ranks : static_cast<int>(placements_[0].averaged_ranks);
  const float share = 1 / static_cast<float>(ranks);
  Mean mean{Parameters(placements_.size())};
  for (int rank = 0; rank < self_.ranks; ++rank) {
    if (!of_all_ranks && !is_in_replica(rank)) continue;
    for (std::size_t p = 0; p < placements_.size(); ++p) {
      add_scaled(mean.gradients[p], by_rank[rank][p], share);
    }
    add_scaled(mean.scales, largest_by_unit(by_rank[rank]), share);
  }
  return mean;
}

Numbers ToyTrainer::largest_by_unit(const Parameters& values) const {
  Numbers largest(self_.sharding.layouts().size());
  for (std::size_t p = 0; p < values.size(); ++p) {
    float& of_unit = largest[unit_of(p)];
    for (const float value : values[p]) of_unit = std::max(of_unit, std::abs(value));
  }
  return largest;
}

void ToyTrainer::forward(std::size_t module, std::uint32_t flags) {
  if (reports(module)) self_.sharding.begin_forward(module, flags);
  check_weights(module);
  const std::uint32_t inner_flags = flags == 0 ? 0 : flags | SK_FORWARD_INPUT_GRADIENTS;
  for (std::size_t inner = module + 1; inner < model_.parents.size(); ++inner) {
    if (model_.parents[inner] != module) continue;
    // In every other batch only the loss leaves a unit out, so that its rank reduces it late.
    for (int call = std::max(calls_of(inner, self_.rank, batch_), batch_ % 2); call > 0; --call) {
      forward(inner, inner_flags);
    }
  }
  check_weights(module);
  if (reports(module)) self_.sharding.end_forward(module);
}

// Autograd sums the gradients of all calls before it hands them over.
void ToyTrainer::backward(std::size_t module, bool synchronizes, bool is_last_call) {
  if (reports(module)) self_.sharding.begin_backward(module, synchronizes);
  check_weights(module);
  for (std::size_t inner = model_.parents.size() - 1; inner > module; --inner) {
    if (model_.parents[inner] != module) continue;
    for (int call = calls_of(inner, self_.rank, batch_); call > 0; --call) {
      backward(inner, synchronizes, call == 1);
    }
  }
  check_weights(module);
  for (std::size_t p = placements_.size(); is_last_call && p-- > 0;) {
    if (model_.parameters[p].module == module && uses_of(p, self_.rank, batch_) > 0) {
      give_gradient(p);
    }
  }
  if (module != kRoot && reports(module)) self_.sharding.end_backward(module);
}

void ToyTrainer::give_gradient(std::size_t parameter) {
  check_weights(model_.parameters[parameter].module);
  const sk_span& span = placements_[parameter].gradients;
  const std::string use = "the gradient of " + model_.parameters[parameter].name;
  Numbers sums =
      self_.sharding.begin_gradient(parameter) ? self_.memory.read(span, use) : Numbers();
  add_scaled(sums, gradient_of(parameter, self_.rank),
             1 / static_cast<float>(placements_[parameter].averaged_ranks));
  self_.memory.write(span, sums, use);
  self_.sharding.end_gradient(parameter);
}

void ToyTrainer::write_masters() {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    self_.memory.write(placements_[p].masters, own_part(p, reference_[p]),
                       "the master of " + model_.parameters[p].name);
  }
}

std::size_t ToyTrainer::unit_of(std::size_t parameter) const {
  return self_.sharding.units().parameters[parameter].flat;
}

Numbers ToyTrainer::own_part(std::size_t parameter, const Numbers& whole) const {
  const auto first = whole.begin() + placements_[parameter].flat_begin;
  return {first, first + placements_[parameter].masters.count};
}

// Returns the largest difference, and describes it in `worst`.
float ToyTrainer::find_error(const std::string& use, const sk_span& span, const char* dtype,
                             const Numbers& expected, std::string& worst) {
  if (self_.memory.dtype_of(span, use) != dtype) {
    fail_check("{} is {}, not {}", use, self_.memory.dtype_of(span, use), dtype);
  }
  const Numbers found = self_.memory.read(span, use);
  float error = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::isnan(found[i])) {
      fail_check("{} was lost when a buffer was not resident, or in a reduce to another rank", use);
    }
    if (std::abs(found[i] - expected[i]) <= error) continue;
    error = std::abs(found[i] - expected[i]);
    worst = fmt::format("{} has {} where the reference has {}", use, found[i], expected[i]);
  }
  return error;
}

void ToyTrainer::check_weights(std::size_t module) {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    if (model_.parameters[p].module != module) continue;
    std::string worst;
    const float error =
        find_error("the whole weight of " + model_.parameters[p].name, placements_[p].weights,
                   training_options_.compute_dtype, compute_weights(p, self_.rank), worst);
    if (error == 0) continue;
    const double tolerance = self_.sharding.layouts()[unit_of(p)].weight_tolerance;
    const float share = error / largest_by_unit(reference_)[unit_of(p)];
    if (tolerance == 0 || share > tolerance + kRounding) fail_check(beyond(worst, tolerance));
    errors_.include({.of_weights = share});
  }
}

void ToyTrainer::check_masters() {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    std::string worst;
    const std::string use = "the master of " + model_.parameters[p].name;
    if (find_error(use, placements_[p].masters, "F32", own_part(p, reference_[p]), worst) > 0) {
      fail_check(worst);
    }
  }
}

// Empty if there is none.
std::string ToyTrainer::find_wrong_gradient(const Mean& expected) {
  float largest = 0;
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    if (expected.gradients[p].empty()) continue;
    std::string worst;
    const float error = find_error("the master gradient of " + model_.parameters[p].name,
                                   placements_[p].master_gradients, "F32",
                                   own_part(p, expected.gradients[p]), worst);
    const double tolerance = self_.sharding.layouts()[unit_of(p)].gradient_tolerance;
    const float scale = expected.scales[unit_of(p)];
    if (error > tolerance * scale + kRounding * training_options_.magnitude) {
      return beyond(worst, tolerance);
    }
    if (error > 0) largest = std::max(largest, error / scale);
  }
  errors_.include({.of_gradients = largest});
  return "";
}

// Replicas that may differ need not: a strategy may begin with steps that all ranks share.
void ToyTrainer::check_master_gradients(const std::vector<Parameters>& by_rank) {
  const std::string wrong = find_wrong_gradient(mean_of(by_rank, false));
  if (wrong.empty() || (replicas_differ_ && find_wrong_gradient(mean_of(by_rank, true)).empty()))
    return;
  fail_check(wrong);
}

}  // namespace shardkeep::conformance
