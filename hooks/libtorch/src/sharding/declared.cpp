#include "sharding/declared.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "sharding/sharded_model.h"

namespace shardkeep {
namespace detail {
namespace {

using Extents = std::vector<std::int64_t>;

struct Declared {
  // Keeps the address from going to another tensor, but not the elements.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  Extents local_shape;
  Declaration declaration;  // with its shape and boxes filled in
};

class Declarations {
 public:
  void add(const at::Tensor& tensor, Declaration declaration) {
    const std::lock_guard lock(mutex_);
    if (by_tensor_.size() >= 2 * size_after_sweep_) {
      std::erase_if(by_tensor_, [](const auto& one) { return one.second->tensor.expired(); });
      size_after_sweep_ = by_tensor_.size();
    }
    by_tensor_[tensor.unsafeGetTensorImpl()] =
        std::make_shared<Declared>(Declared{decltype(Declared::tensor)(tensor.getIntrusivePtr()),
                                            tensor.sizes().vec(), std::move(declaration)});
  }

  std::shared_ptr<const Declared> find(const at::Tensor& tensor) const {
    const std::lock_guard lock(mutex_);
    const auto found = by_tensor_.find(tensor.unsafeGetTensorImpl());
    return found == by_tensor_.end() ? nullptr : found->second;
  }

  bool empty() const {
    const std::lock_guard lock(mutex_);
    return by_tensor_.empty();
  }

 private:
  mutable std::mutex mutex_;
  std::map<const void*, std::shared_ptr<const Declared>> by_tensor_;
  std::size_t size_after_sweep_ = 0;
};

Declarations& declarations() {
  static auto* const all = new Declarations;  // a static keeper may be destroyed after it
  return *all;
}

std::string subject_of(const Declaration& declaration) {
  return declaration.name.empty() ? "the tensor" : declaration.name;
}

void check_box(const Declaration& declaration, const char* kind, at::IntArrayRef offsets,
               at::IntArrayRef sizes, at::IntArrayRef room) {
  const std::size_t dims = declaration.shape.size();
  bool fits = offsets.size() == dims && sizes.size() == dims && room.size() == dims;
  for (std::size_t d = 0; fits && d < dims; ++d) {
    fits =
        sizes[d] >= 0 && sizes[d] <= room[d] && offsets[d] >= 0 && offsets[d] <= room[d] - sizes[d];
  }
  if (fits) return;
  throw Error(c10::str(subject_of(declaration), " is declared to hold ", sizes, " at ", offsets,
                       ", which lies outside its ", kind, " shape, ", room,
                       "; give a number for each global dimension"));
}

void check_apart(const Declaration& declaration, const ShardBox& one, const ShardBox& other) {
  for (std::size_t d = 0; d < one.sizes.size(); ++d) {
    const std::int64_t end =
        std::min(one.local_offsets[d] + one.sizes[d], other.local_offsets[d] + other.sizes[d]);
    if (std::max(one.local_offsets[d], other.local_offsets[d]) >= end) return;
  }
  throw Error(c10::str("two boxes of ", subject_of(declaration), " overlap in its own memory, at ",
                       at::IntArrayRef(one.local_offsets), " and ",
                       at::IntArrayRef(other.local_offsets), "; check their local_offsets"));
}

}  // namespace

std::optional<Shard> declared_shard(const at::Tensor& tensor) {
  const auto found = declarations().find(tensor);
  if (!found) return std::nullopt;
  if (tensor.sizes() != found->local_shape) {
    throw Error(c10::str(subject_of(found->declaration), " was ",
                         at::IntArrayRef(found->local_shape), " when it was declared and is now ",
                         tensor.sizes(), "; call declare_shard() again"));
  }
  return Shard{.shape = found->declaration.shape, .boxes = found->declaration.boxes};
}

std::string global_key(const at::Tensor& tensor, const std::string& own_key) {
  const auto found = declarations().find(tensor);
  return found && !found->declaration.name.empty() ? found->declaration.name : own_key;
}

bool is_split(const torch::nn::Module& model) {
  const auto is_declared = [](const at::Tensor& one) { return bool(declarations().find(one)); };
  // Every mark asks, and most programs declare nothing.
  return !declarations().empty() && (std::ranges::any_of(model.parameters(), is_declared) ||
                                     std::ranges::any_of(model.buffers(), is_declared));
}

}  // namespace detail

void declare_shard(const at::Tensor& tensor, Declaration declaration) {
  if (!tensor.defined()) throw Error("declare_shard() was given an undefined tensor");
  if (detail::find_sharded(tensor)) {
    throw Error("declare_shard() takes a plain tensor, and not one that shard() has placed");
  }
  auto& [shape, offsets, boxes, name] = declaration;
  if (!offsets.empty() && !boxes.empty()) {
    throw Error("declare_shard() takes offsets or boxes, and not both");
  }
  detail::Extents local = tensor.sizes().vec();
  if (shape.empty()) shape = local;
  if (local.size() < shape.size()) local.insert(local.begin(), shape.size() - local.size(), 1);
  const detail::Extents origin(shape.size(), 0);
  if (boxes.empty()) boxes.push_back({offsets.empty() ? origin : offsets, local, origin});
  for (const ShardBox& box : boxes) {
    detail::check_box(declaration, "global", box.offsets, box.sizes, shape);
    detail::check_box(declaration, "local", box.local_offsets, box.sizes, local);
    for (const ShardBox* earlier = boxes.data(); earlier != &box; ++earlier) {
      detail::check_apart(declaration, *earlier, box);
    }
  }
  detail::declarations().add(tensor, std::move(declaration));
}

}  // namespace shardkeep
