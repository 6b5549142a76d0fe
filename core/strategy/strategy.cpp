#include "strategy/strategy.h"

#include <exception>
#include <span>

#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "state/coverage.h"

struct sk_plan {
  const shardkeep::Object& object;
  std::vector<shardkeep::HeldPiece> pieces;
  std::exception_ptr failure;
};

namespace shardkeep {
namespace {

void add_checked_piece(sk_plan& plan, std::uint64_t index, const std::int64_t* offsets,
                       const std::int64_t* sizes) {
  if (index >= plan.object.tensors.size()) {
    throw Error(SK_ERROR_PLUGIN, "it planned tensor {} of {}; run `shardkeep check-plugin` on it",
                index, plan.object.tensors.size());
  }
  const Tensor& tensor = plan.object.tensors[index];
  const std::size_t ndim = tensor.info.shape.size();
  if (ndim > 0 && (offsets == nullptr || sizes == nullptr)) {
    throw Error(SK_ERROR_PLUGIN,
                "it planned a piece of {} with no box; run `shardkeep check-plugin` on it",
                tensor.info.name);
  }
  // Most often it is just what the rank holds.
  if (const View* all = tensor.views.size() == 1 ? tensor.views.data() : nullptr;
      all != nullptr && std::ranges::equal(all->box.offsets, std::span(offsets, ndim)) &&
      std::ranges::equal(all->box.sizes, std::span(sizes, ndim)) && all->box.volume() > 0) {
    return plan.pieces.push_back({&tensor, *all});
  }
  const Box box{Shape(offsets, offsets + ndim), Shape(sizes, sizes + ndim)};
  if (std::count(box.sizes.begin(), box.sizes.end(), 0) > 0) return;

  std::int64_t held = 0;
  if (contains(Box::whole(tensor.info.shape), box)) {
    for (const View& view : tensor.views) {
      const Box shared = intersect(view.box, box);
      if (shared.volume() > 0) plan.pieces.push_back({&tensor, view.part(shared)});
      held += shared.volume();
    }
  }
  if (held == 0 || held != box.volume()) {
    throw Error(SK_ERROR_PLUGIN,
                "it planned {} at {} of {}, which this rank does not hold; run `shardkeep "
                "check-plugin` on it",
                show_shape(box.sizes), show_shape(box.offsets), tensor.info.name);
  }
}

void add_piece(sk_plan* plan, std::uint64_t index, const std::int64_t* offsets,
               const std::int64_t* sizes) noexcept {
  try {
    if (!plan->failure) add_checked_piece(*plan, index, offsets, sizes);
  } catch (...) {
    plan->failure = std::current_exception();
  }
}

}  // namespace

const sk_host& host_table() {
  static constexpr sk_host kHost{sizeof(sk_host), SK_ABI_MINOR, create_error, add_piece};
  return kHost;
}

Strategy::Strategy(const LoadedPlugin& plugin, const std::vector<Option>& options, int rank,
                   int ranks)
    : plugin_(plugin) {
  if (plugin.hooks.create == nullptr) {
    if (options.empty()) return;
    throw Error(SK_ERROR_CONFIG,
                "strategy '{}': unknown option '{}'; it takes none, so remove [strategy.options]",
                name(), options.front().key);
  }
  std::vector<sk_option> given;
  given.reserve(options.size());
  for (const Option& option : options) {
    given.push_back({sizeof(sk_option), option.type, option.key.c_str(), option.text.c_str(),
                     option.integer, option.real});
  }
  auto setup = make_sized<sk_strategy_setup>();
  setup.rank = static_cast<std::uint32_t>(rank);
  setup.ranks = static_cast<std::uint32_t>(ranks);
  setup.options = given.data();
  setup.option_count = static_cast<std::uint32_t>(given.size());
  try {
    throw_if_failed(plugin.hooks.create(&setup, &instance_));
  } catch (const Error& error) {
    throw error.within(fmt::format("strategy '{}'", name()));
  }
}

Strategy::~Strategy() {
  if (instance_ != nullptr && plugin_.hooks.destroy != nullptr) plugin_.hooks.destroy(instance_);
}

std::vector<HeldPiece> Strategy::plan_save(const Object& object) const {
  return plan(plugin_.hooks.plan_save, object);
}

std::vector<HeldPiece> Strategy::plan_load(const Object& object) const {
  std::vector<HeldPiece> pieces = plan(plugin_.hooks.plan_load, object);
  std::vector<const HeldPiece*> in_order;
  in_order.reserve(pieces.size());
  for (const HeldPiece& piece : pieces) in_order.push_back(&piece);
  std::ranges::stable_sort(in_order, {}, &HeldPiece::tensor);
  auto end = in_order.begin();
  for (const Tensor& tensor : object.tensors) {
    const auto first = end;
    while (end != in_order.end() && (*end)->tensor == &tensor) ++end;
    std::int64_t held = 0;
    for (const View& view : tensor.views) held += view.box.volume();
    // Each piece lies within what is held.
    if (end - first == 1 && (*first)->view.box.volume() == held) continue;
    std::vector<OwnedBox> boxes;
    for (const HeldPiece* piece : std::span(first, end))
      boxes.push_back({piece->view.box, "its plan"});
    if (auto fault = find_coverage_fault(tensor.info.shape, held, std::move(boxes))) {
      throw blame(Error(SK_ERROR_PLUGIN, "for {}, {}", tensor.info.name, *fault), object);
    }
  }
  return pieces;
}

std::uint32_t Strategy::after_load(const Object& object, bool weights_only) {
  if (plugin_.hooks.after_load == nullptr) return 0;
  auto loaded = make_sized<sk_loaded>();
  loaded.kind = object.kind;
  loaded.object = object.name.c_str();
  loaded.distributed_type = object.distributed_type.c_str();
  loaded.weights_only = weights_only ? 1 : 0;
  std::uint32_t repairs = 0;
  try {
    throw_if_failed(plugin_.hooks.after_load(instance_, &loaded, &repairs));
  } catch (const Error& error) {
    throw blame(error, object);
  }
  return repairs;
}

std::vector<HeldPiece> Strategy::plan(PlanHook hook, const Object& object) const {
  std::vector<sk_tensor> tensors;
  tensors.reserve(object.tensors.size());
  for (const Tensor& tensor : object.tensors) tensors.push_back(tensor_to_abi(tensor));
  auto holdings = make_sized<sk_holdings>();
  holdings.kind = object.kind;
  holdings.object = object.name.c_str();
  holdings.distributed_type = object.distributed_type.c_str();
  holdings.tensors = tensors.data();
  holdings.tensor_count = tensors.size();

  sk_plan plan{object, {}, nullptr};
  plan.pieces.reserve(tensors.size());
  try {
    throw_if_failed(hook(instance_, &holdings, &plan));
    if (plan.failure) std::rethrow_exception(plan.failure);
  } catch (const Error& error) {
    throw blame(error, object);
  }
  return std::move(plan.pieces);
}

Error Strategy::blame(const Error& error, const Object& object) const {
  return error.within(fmt::format("strategy '{}' failed on '{}'", name(), object.name));
}

}  // namespace shardkeep
