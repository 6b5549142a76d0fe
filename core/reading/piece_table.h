// Where the pieces of an index's tensors are, as far as the files' headers have been read.
#pragma once

#include <vector>

#include "format/manifest.h"
#include "format/safetensors.h"

namespace shardkeep {

// Borrows the index and the files' records. Damage throws an Error with SK_ERROR_DAMAGED.
class PieceTable {
 public:
  struct Located {
    const FileRecord* file;
    StoredPiece piece;  // without its name
  };

  explicit PieceTable(const Index& index)
      : index_(index), by_name_(index, SK_ERROR_DAMAGED), pieces_(index.tensors.size()) {}

  const Index& index() const { return index_; }
  // Looks through aliases. Null if there is none.
  const TensorInfo* find(std::string_view name) const { return by_name_.find(name); }

  void add(const FileRecord& file, StoredPiece piece);

  // The rest is for tensors that `find` gave.
  const std::vector<Located>& pieces_of(const TensorInfo& tensor) const {
    return pieces_[&tensor - index_.tensors.data()];
  }
  // Throws unless the pieces have each element of the box once.
  void check_coverage(const TensorInfo& tensor, const Box& box) const;

 private:
  const Index& index_;
  const TensorsByName by_name_;
  std::vector<std::vector<Located>> pieces_;
};

}  // namespace shardkeep
