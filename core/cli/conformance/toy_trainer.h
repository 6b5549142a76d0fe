// One rank of a trainer that reports to core what autograd would. Each element's loss is half its
// squared distance from a target that depends on the rank and the batch.
//
// Beside the lent memory it keeps a reference: the unsharded model, trained on the batches of its
// replica's ranks. Whatever it reads through the plugin's layout must agree with that. Only what
// finish_step does to the masters is taken on trust, since that is the strategy's own algorithm.
#pragma once

#include <algorithm>
#include <vector>

#include "cli/conformance/held_state.h"
#include "cli/conformance/sharded_job.h"

namespace shardkeep::conformance {

struct TrainingOptions {
  const char* compute_dtype = "F32";
  std::vector<bool> synchronizes{true};  // for each backward of a step
  bool skips_units = false;              // other ones on each rank
  bool repeats_a_unit = false;
  bool evaluates = false;  // before each training forward
  float magnitude = 1;     // of the weights and the gradients
};

// The largest so far, in the terms of sk_layout's tolerances.
struct Errors {
  bool is_tolerated = false;
  float of_weights = 0;
  float of_gradients = 0;

  void include(const Errors& other) {
    *this = {is_tolerated || other.is_tolerated, std::max(of_weights, other.of_weights),
             std::max(of_gradients, other.of_gradients)};
  }
};

// Has nested, frozen and partly frozen units, and some with fewer elements than there are ranks.
ToyModel toy_model(const TrainingOptions& training_options);

class ToyTrainer {
 public:
  // Fills in the masters.
  ToyTrainer(const ShardedRank& self, const TrainingOptions& training_options);

  void step();
  // A forward that no backward follows.
  void evaluate(bool records);

  // As a load does. The masters in `held` must be those of `weights`.
  void restore(HeldState& held, const Parameters& weights, int steps);

  const Errors& errors() const { return errors_; }

 private:
  // Of some ranks' gradients, with the scale of each unit's tolerance.
  struct Mean {
    Parameters gradients;  // empty for one that none of them has used
    Numbers scales;
  };

  float scatter(std::size_t parameter, std::size_t element, int rank, int batch) const;
  int calls_of(std::size_t module, int rank, int batch) const;
  int uses_of(std::size_t parameter, int rank, int batch) const;
  bool is_in_replica(int rank) const;
  Numbers compute_weights(std::size_t parameter, int rank) const;
  Numbers gradient_of(std::size_t parameter, int rank) const;
  void add_reference_gradients(std::vector<Parameters>& by_rank) const;
  Mean mean_of(const std::vector<Parameters>& by_rank, bool of_all_ranks) const;
  Numbers largest_by_unit(const Parameters& values) const;
  void finish_step();
  void follow_masters();

  bool reports(std::size_t module) const { return module == 0 || !is_whole_; }
  void forward(std::size_t module, std::uint32_t flags);
  void backward(std::size_t module, bool synchronizes, bool is_last_call);
  void give_gradient(std::size_t parameter);
  void write_masters();

  std::size_t unit_of(std::size_t parameter) const;
  Numbers own_part(std::size_t parameter, const Numbers& whole) const;
  float find_error(const std::string& use, const sk_span& span, const char* dtype,
                   const Numbers& expected, std::string& worst);
  void check_weights(std::size_t module);
  void check_masters();
  std::string find_wrong_gradient(const Mean& expected);
  void check_master_gradients(const std::vector<Parameters>& by_rank);

  const ShardedRank self_;
  const TrainingOptions training_options_;
  const ToyModel model_;
  const std::vector<sk_placement>& placements_;
  bool is_whole_ = true;
  bool replicas_differ_ = false;
  Parameters& reference_;
  Errors errors_;
  std::vector<Bytes> state_;  // the strategy's own, as it last had the right to leave it
  int steps_ = 0;
  int batch_ = 0;
};

}  // namespace shardkeep::conformance
