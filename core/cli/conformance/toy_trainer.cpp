#include "cli/conformance/toy_trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {
namespace {

enum Module : std::size_t { kRoot, kFirst, kFrozen, kOuter, kInner, kTiny, kLast };

constexpr float kLearningRate = 0.25F;
// Gradients are about 1, and the ranks' may be summed in any order.
constexpr float kGradientTolerance = 1e-5F;

// Between -1 and 1, and unlike its neighbours along each argument.
float scatter(std::size_t parameter, std::size_t element, int rank, int batch) {
  return static_cast<float>(std::sin(1 + 7 * parameter + 13 * element + 29 * rank + 53 * batch));
}

void add_share(Numbers& sums, const Numbers& gradient, int ranks) {
  sums.resize(gradient.size());
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += gradient[i] / static_cast<float>(ranks);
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
      placements_(self.sharding.placements()) {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    is_whole_ = is_whole_ && placements_[p].is_whole != 0;
    Numbers& weights = reference_.emplace_back(element_count(model_.parameters[p].shape));
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = scatter(p, i, 0, 0);
  }
  write_masters();
}

void ToyTrainer::step() {
  const Activity activity(fmt::format("step {}", steps_ + 1));
  Parameters unsynchronized(reference_.size());
  Parameters synchronized;
  batch_ = steps_ * static_cast<int>(training_options_.synchronizes.size());
  for (const bool synchronizes : training_options_.synchronizes) {
    if (training_options_.evaluates) evaluate(steps_ % 2 == 1);
    ++batch_;
    forward(kRoot, SK_FORWARD_RECORDS);
    backward(kRoot, synchronizes, true);
    std::vector<std::uint8_t> used(reference_.size());
    self_.sharding.finish_backward(used.data());
    add_reference_gradients(unsynchronized, self_.ranks, batch_);
    if (!synchronizes) continue;
    synchronized = std::exchange(unsynchronized, Parameters(reference_.size()));
    check_master_gradients(synchronized);
  }
  self_.sharding.begin_step();
  check_master_gradients(synchronized);
  check_masters();
  // The reference's own step, so that weights can be compared exactly however gradients round.
  step_reference(self_.ranks);
  write_masters();
  self_.sharding.end_step();
}

void ToyTrainer::evaluate(bool records) {
  const Activity activity("in an evaluation");
  forward(kRoot, records ? SK_FORWARD_RECORDS : 0);
  check_masters();
}

Holding ToyTrainer::hold_masters() {
  Holding holding(SK_KIND_MODEL, self_.sharding.type());
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    const ToyParameter& parameter = model_.parameters[p];
    holding.add_masters(parameter.name, parameter.shape, placements_[p]).frozen =
        !parameter.trainable;
    const Numbers masters =
        self_.memory.read(placements_[p].masters, "the master of " + parameter.name);
    std::copy_n(reinterpret_cast<const std::byte*>(masters.data()), masters.size() * sizeof(float),
                holding.room(p).begin() + placements_[p].flat_begin * sizeof(float));
  }
  return holding;
}

void ToyTrainer::resume(WholeTensors& saved, int steps, int saving_ranks) {
  Holding holding = hold_masters();
  load(self_.strategy, holding, saved);
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    Numbers loaded(reference_[p].size());
    std::copy(holding.room(p).begin(), holding.room(p).end(),
              reinterpret_cast<std::byte*>(loaded.data()));
    self_.memory.write(placements_[p].masters, own_part(p, loaded),
                       "the master of " + model_.parameters[p].name);
  }
  self_.sharding.end_step();
  while (steps_ < steps) step_reference(saving_ranks);
  check_masters();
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

Numbers ToyTrainer::gradient_of(std::size_t parameter, const Numbers& weights, int rank,
                                int batch) const {
  const auto uses = static_cast<float>(uses_of(parameter, rank, batch));
  Numbers gradient(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    gradient[i] = uses * (weights[i] - scatter(parameter, i, rank, batch));
  }
  return gradient;
}

Numbers ToyTrainer::compute_weights(std::size_t parameter) const {
  Numbers weights = reference_[parameter];
  for (float& weight : weights) weight = round_to(training_options_.compute_dtype, weight);
  return weights;
}

// A parameter that no rank has used keeps an empty sum.
void ToyTrainer::add_reference_gradients(Parameters& sums, int ranks, int batch) const {
  for (std::size_t p = 0; p < sums.size(); ++p) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (uses_of(p, rank, batch) == 0) continue;
      add_share(sums[p], gradient_of(p, compute_weights(p), rank, batch), ranks);
    }
  }
}

void ToyTrainer::step_reference(int ranks) {
  const auto batches = static_cast<int>(training_options_.synchronizes.size());
  Parameters sums(reference_.size());
  for (int i = 1; i <= batches; ++i) add_reference_gradients(sums, ranks, steps_ * batches + i);
  for (std::size_t p = 0; p < sums.size(); ++p) {
    for (std::size_t i = 0; i < sums[p].size(); ++i) reference_[p][i] -= kLearningRate * sums[p][i];
  }
  ++steps_;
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
  const Numbers gradient = gradient_of(parameter, read_weights(parameter), self_.rank, batch_);
  const sk_span& span = placements_[parameter].gradients;
  const std::string use = "the gradient of " + model_.parameters[parameter].name;
  Numbers sums =
      self_.sharding.begin_gradient(parameter) ? self_.memory.read(span, use) : Numbers();
  add_share(sums, gradient, self_.ranks);
  self_.memory.write(span, sums, use);
  self_.sharding.end_gradient(parameter);
}

void ToyTrainer::write_masters() {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    self_.memory.write(placements_[p].masters, own_part(p, reference_[p]),
                       "the master of " + model_.parameters[p].name);
  }
}

Numbers ToyTrainer::own_part(std::size_t parameter, const Numbers& whole) const {
  const auto first = whole.begin() + placements_[parameter].flat_begin;
  return {first, first + placements_[parameter].masters.count};
}

// Returns what it has read.
Numbers ToyTrainer::expect(const char* what, std::size_t parameter, const sk_span& span,
                           const char* dtype, const Numbers& expected, float tolerance) {
  const std::string use = fmt::format("the {} of {}", what, model_.parameters[parameter].name);
  if (self_.memory.dtype_of(span, use) != dtype) {
    fail_check("{} is {}, not {}", use, self_.memory.dtype_of(span, use), dtype);
  }
  Numbers found = self_.memory.read(span, use);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::isnan(found[i])) fail_check("{} was lost when a buffer was not resident", use);
    if (std::abs(found[i] - expected[i]) <= tolerance) continue;
    fail_check("{} has {} where the reference has {}", use, found[i], expected[i]);
  }
  return found;
}

Numbers ToyTrainer::read_weights(std::size_t parameter) {
  return expect("whole weight", parameter, placements_[parameter].weights,
                training_options_.compute_dtype, compute_weights(parameter));
}

void ToyTrainer::check_weights(std::size_t module) {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    if (model_.parameters[p].module == module) read_weights(p);
  }
}

void ToyTrainer::check_masters() {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    expect("master", p, placements_[p].masters, "F32", own_part(p, reference_[p]));
  }
}

void ToyTrainer::check_master_gradients(const Parameters& expected) {
  for (std::size_t p = 0; p < placements_.size(); ++p) {
    if (expected[p].empty()) continue;
    expect("master gradient", p, placements_[p].master_gradients, "F32", own_part(p, expected[p]),
           kGradientTolerance);
  }
}

}  // namespace shardkeep::conformance
