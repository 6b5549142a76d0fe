#include "ops/plans/file_plan.h"

namespace shardkeep {

std::vector<DataFile> FilePlan::lay_out(const std::vector<PlannedObject>& plan,
                                        const std::set<std::string>& elsewhere,
                                        std::uint64_t digest) {
  if (digest_ != digest) {
    digest_.reset();
    plan_anew(plan, elsewhere);
    digest_ = digest;
  }
  std::vector<const View*> views;
  views.reserve(pieces_);
  for (const PlannedObject& planned : plan) {
    for (const HeldPiece& piece : planned.pieces) views.push_back(&piece.view);
  }
  std::vector<DataFile> files = files_;
  for (DataFile& file : files) {
    file.views.reserve(file.sources.size());
    for (const std::uint32_t source : file.sources) file.views.push_back(*views[source]);
  }
  return files;
}

void FilePlan::plan_anew(const std::vector<PlannedObject>& plan,
                         const std::set<std::string>& elsewhere) {
  constexpr std::uint32_t kEmpty = UINT32_MAX;
  std::vector<OutgoingPiece> outgoing;
  std::vector<std::uint32_t> numbers;
  // A header needs only the box.
  const auto add = [&](const Tensor& tensor, const Box& box, std::uint32_t number) {
    const TensorInfo& info = tensor.info;
    outgoing.push_back(
        {info.name, info.dtype, {.box = box, .element_bytes = info.dtype.bytes}, tensor.frozen});
    numbers.push_back(number);
  };
  pieces_ = 0;
  for (const PlannedObject& planned : plan) {
    for (const auto& [tensor, view] : planned.pieces) {
      if (!elsewhere.contains(tensor->info.name)) add(*tensor, view.box, pieces_);
      ++pieces_;
    }
    // No plan has a piece of an empty tensor, but other readers learn of it only from a file.
    for (const Tensor& tensor : planned.object->tensors) {
      if (tensor.info.bytes() == 0 && tensor.replica == 0)
        add(tensor, whole_view(tensor).box, kEmpty);
    }
  }
  files_ = lay_out_shared(outgoing);
  for (DataFile& file : files_) {
    file.views = std::vector<View>();
    for (std::uint32_t& source : file.sources) source = numbers[source];
    std::erase(file.sources, kEmpty);
  }
}

std::vector<std::string_view> FilePlan::parts() const {
  std::vector<std::string_view> parts(pieces_);
  for (const DataFile& file : files_) {
    for (const std::uint32_t source : file.sources) parts[source] = file.part;
  }
  return parts;
}

}  // namespace shardkeep
