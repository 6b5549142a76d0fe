#include "reading/piece_table.h"

#include "state/coverage.h"

namespace shardkeep {

void PieceTable::add(const FileRecord& file, StoredPiece piece) {
  const std::string name = std::exchange(piece.name, {});
  const TensorInfo* tensor = find(name);
  if (tensor == nullptr || tensor->name != name || tensor->dtype != piece.dtype) {
    throw Error(SK_ERROR_DAMAGED, "{} has {} as {}, which is not declared", file.name, name,
                piece.dtype.name);
  }
  if (!contains(Box::whole(tensor->shape), piece.box)) {
    throw Error(SK_ERROR_DAMAGED, "for {}, {}", name,
                find_coverage_fault(tensor->shape, 0, {{piece.box, file.name}}).value_or(""));
  }
  pieces_[tensor - index_.tensors.data()].push_back({&file, std::move(piece)});
}

void PieceTable::check_coverage(const TensorInfo& tensor, const Box& box) const {
  const std::vector<Located>& pieces = pieces_of(tensor);
  if (pieces.size() == 1 && contains(pieces[0].piece.box, box)) return;
  std::vector<OwnedBox> boxes;
  for (const auto& [file, piece] : pieces) {
    if (Box shared = intersect(piece.box, box); shared.volume() > 0)
      boxes.push_back({std::move(shared), file->name});
  }
  if (auto fault = find_coverage_fault(tensor.shape, box.volume(), std::move(boxes))) {
    throw Error(SK_ERROR_DAMAGED, "for {}, {}", tensor.name, *fault);
  }
}

}  // namespace shardkeep
