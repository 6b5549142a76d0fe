// One rank of a trainer that reports to core what autograd would. Each element's loss is half its
// squared distance from a target that depends on the rank and the batch.
//
// Beside the lent memory it keeps a reference: the unsharded model, trained on all ranks' batches.
// Whatever it reads through the plugin's layout must agree with that.
#pragma once

#include <vector>

#include "cli/conformance/holding.h"
#include "cli/conformance/sharded_job.h"

namespace shardkeep::conformance {

struct TrainingOptions {
  const char* compute_dtype = "F32";
  std::vector<bool> synchronizes{true};  // for each backward of a step
  bool skips_units = false;              // other ones on each rank
  bool repeats_a_unit = false;
  bool evaluates = false;  // before each training forward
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

  Holding hold_masters();
  // `saved` must be what such a trainer had after so many steps on so many ranks.
  void resume(WholeTensors& saved, int steps, int saving_ranks);

 private:
  using Parameters = std::vector<Numbers>;

  int calls_of(std::size_t module, int rank, int batch) const;
  int uses_of(std::size_t parameter, int rank, int batch) const;
  Numbers gradient_of(std::size_t parameter, const Numbers& weights, int rank, int batch) const;
  Numbers compute_weights(std::size_t parameter) const;
  void add_reference_gradients(Parameters& sums, int ranks, int batch) const;
  void step_reference(int ranks);

  bool reports(std::size_t module) const { return module == 0 || !is_whole_; }
  void forward(std::size_t module, std::uint32_t flags);
  void backward(std::size_t module, bool synchronizes, bool is_last_call);
  void give_gradient(std::size_t parameter);
  void write_masters();

  Numbers own_part(std::size_t parameter, const Numbers& whole) const;
  Numbers expect(const char* what, std::size_t parameter, const sk_span& span, const char* dtype,
                 const Numbers& expected, float tolerance = 0);
  Numbers read_weights(std::size_t parameter);
  void check_weights(std::size_t module);
  void check_masters();
  void check_master_gradients(const Parameters& expected);

  const ShardedRank self_;
  const TrainingOptions training_options_;
  const ToyModel model_;
  const std::vector<sk_placement>& placements_;
  bool is_whole_ = true;
  Parameters reference_;
  int steps_ = 0;
  int batch_ = 0;
};

}  // namespace shardkeep::conformance
