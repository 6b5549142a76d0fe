#include "cli/conformance/holding.h"

#include "cli/conformance/isolation.h"
#include "state/copy.h"
#include "state/coverage.h"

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

}  // namespace

Holding::Holding(std::uint32_t kind, const std::string& distributed_type)
    : object_{.name = kind == SK_KIND_MODEL ? "model" : "optimizer",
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
  if (placement.is_whole != 0) return add_whole(key, "F32", shape);
  Tensor& tensor = add_flat(key, "F32", shape, {placement.flat_begin, placement.masters.count});
  tensor.replica = placement.replica;
  tensor.replicas = std::max(placement.replicas, 1U);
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
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string owner = fmt::format("rank {}", rank);
    const Activity on_rank(owner);
    const Object offered = offered_to_save(holdings[rank].object(), rank, ranks, first_caller);
    for (const HeldPiece& piece : strategies[rank]->plan_save(offered)) {
      const TensorInfo& info = piece.tensor->info;
      copy_shared(piece.view, view_of_whole(info, saved[info.name]));
      boxes[info.name].push_back({piece.view.box, owner});
    }
  }
  for (const Tensor& tensor : holdings.front().object().tensors) {
    const TensorInfo& info = tensor.info;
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
    copy_shared(view_of_whole(info, saved.at(info.name)), piece.view);
  }
  strategy.after_load(holding.object(), false);
}

}  // namespace shardkeep::conformance
