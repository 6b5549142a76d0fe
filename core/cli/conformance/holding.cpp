#include "cli/conformance/holding.h"

#include <deque>

#include "cli/conformance/isolation.h"
#include "ops/plans/replicas.h"
#include "state/copy.h"
#include "state/coverage.h"
#include "state/own_replicas.h"

namespace shardkeep::conformance {
namespace {

View view_of_whole(const TensorInfo& info, Bytes& bytes) {
  bytes.resize(info.bytes());
  return View::packed(bytes.data(), Box::whole(info.shape), info.dtype.bytes);
}

Bytes bytes_in(const View& view) {
  Bytes bytes(view.bytes());
  read_elements(view, 0, view.box.volume(), bytes.data());
  return bytes;
}

// As a save does: leaves only the first of replicas that differ, and numbers and compares those
// that core is to find.
void settle_replicas(std::vector<State>& by_rank) {
  std::deque<Parts> parts;
  std::vector<PartKeys> keys;
  for (State& state : by_rank) {
    set_later_replicas_aside(state[0]);
    keys.push_back(parts.emplace_back(state).keys());
  }
  const Holders holders = find_holders(keys);
  std::uint64_t balance = 0;
  std::vector<std::vector<PartDigest>> digests;
  for (Parts& own : parts) {
    own.place(holders, static_cast<int>(digests.size()));
    balance += own.weigh(true).sharded;
    digests.push_back(own.digests());
  }
  if (balance != 0) fail_check("{}, which it has not declared", explain_conflict(digests));
}

}  // namespace

Holding::Holding(std::uint32_t kind, const std::string& distributed_type)
    : object_{.name = std::array{"@strategy:model", "model", "optimizer"}.at(kind),
              .kind = kind,
              .distributed_type = distributed_type} {}

Tensor& Holding::add_whole(const std::string& key, const char* dtype, const Shape& shape) {
  Tensor& tensor = object_.tensors.emplace_back();
  tensor.info = make_tensor_info(object_.name + "/" + key, dtype, shape, SK_ERROR_INTERNAL);
  const View whole = view_of_whole(tensor.info, rooms_.emplace_back());
  if (whole.box.volume() > 0) tensor.views.push_back(whole);
  return tensor;
}

Tensor& Holding::add_box(const std::string& key, const char* dtype, const Shape& shape,
                         const Box& box) {
  Tensor& tensor = add_whole(key, dtype, shape);
  tensor.spread = SK_SPREAD_SHARDED;
  tensor.views.clear();
  if (box.volume() > 0) tensor.views.push_back(view_of_whole(tensor.info, rooms_.back()).part(box));
  return tensor;
}

Tensor& Holding::add_flat(const std::string& key, const char* dtype, const Shape& shape,
                          Tensor::FlatRange range) {
  Tensor& tensor = add_whole(key, dtype, shape);
  tensor.spread = SK_SPREAD_SHARDED;
  tensor.flat = range;
  tensor.views.clear();
  for (const Box& box : cut_flat_range(Box::whole(shape), range.begin, range.count)) {
    tensor.views.push_back(view_of_whole(tensor.info, rooms_.back()).part(box));
  }
  return tensor;
}

Tensor& Holding::add_masters(const std::string& key, const Shape& shape,
                             const sk_placement& placement) {
  const bool differs = (placement.flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0;
  if (placement.is_whole != 0 && !differs) return add_whole(key, "F32", shape);
  const bool is_box = (placement.flags & SK_PLACEMENT_KEEPS_SHAPE) != 0;
  Tensor& tensor = add_flat(key, "F32", shape, {placement.flat_begin, placement.masters.count});
  // A box cannot say that a rank lacks a scalar.
  if (is_box && !(shape.empty() && tensor.views.empty())) tensor.flat.reset();
  tensor.replica = placement.replica;
  tensor.replicas = std::max(placement.replicas, 1U);
  tensor.replicas_differ = differs;
  return tensor;
}

void Holding::fill(WholeTensors& tensors) {
  for (const Tensor& tensor : object_.tensors) {
    const View whole = view_of_whole(tensor.info, tensors.at(tensor.info.name));
    for (const View& view : tensor.views) copy_shared(whole, view);
  }
}

std::optional<std::string> Holding::find_difference(WholeTensors& tensors) const {
  for (const Tensor& tensor : object_.tensors) {
    const View whole = view_of_whole(tensor.info, tensors.at(tensor.info.name));
    for (const View& view : tensor.views) {
      if (bytes_in(view) != bytes_in(whole.part(view.box))) return tensor.info.name;
    }
  }
  return std::nullopt;
}

Object offered_to_save(const Object& object, int rank, int ranks, int first_caller) {
  if (rank < first_caller) return object.only({SK_SPREAD_SHARDED});
  Object offered = object;
  for (Tensor& tensor : offered.tensors) {
    if (tensor.spread == SK_SPREAD_SHARDED) continue;
    tensor.replica = rank - first_caller;
    tensor.replicas = ranks - first_caller;
  }
  return offered;
}

WholeTensors save(const Strategies& strategies, const std::vector<Holding>& holdings,
                  int first_caller) {
  const Activity activity(
      first_caller == 0 ? "in a save" : fmt::format("in a save by ranks {} and up", first_caller));
  const auto ranks = static_cast<int>(holdings.size());
  WholeTensors saved;
  std::map<std::string, std::vector<OwnedBox>> boxes;
  std::vector<State> offered(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    offered[rank] = {offered_to_save(holdings[rank].object(), rank, ranks, first_caller)};
  }
  settle_replicas(offered);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string owner = fmt::format("rank {}", rank);
    const Activity on_rank(owner);
    for (const HeldPiece& piece : strategies[rank]->plan_save(offered[rank][0])) {
      const TensorInfo& info = piece.tensor->info;
      copy_shared(piece.view, view_of_whole(info, saved[info.name]));
      boxes[info.name].push_back({piece.view.box, owner});
    }
  }
  Index declared;
  for (const Holding& holding : holdings) {
    Index own;
    own.add(holding.object());
    declared.merge(own, false);
  }
  for (const TensorInfo& info : declared.tensors) {
    const auto fault = find_coverage_fault(info.shape, element_count(info.shape), boxes[info.name]);
    if (fault) fail_check("for {}, {}", info.name, *fault);
    saved.try_emplace(info.name);  // one with no elements has had no piece
  }
  return saved;
}

void load(Strategy& strategy, Holding& holding, WholeTensors& saved) {
  const Activity activity("in a load");
  for (const HeldPiece& piece : strategy.plan_load(holding.object())) {
    const TensorInfo& info = piece.tensor->info;
    if (!saved.contains(info.name)) fail_check("{} was not saved", info.name);
    copy_shared(view_of_whole(info, saved.at(info.name)), piece.view);
  }
  strategy.after_load(holding.object(), false);
}

}  // namespace shardkeep::conformance
