// Laying one rank's pieces out in data files.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "format/manifest.h"
#include "format/safetensors.h"
#include "state/index.h"
#include "state/state.h"

namespace shardkeep {

// A file is closed once it passes this size, so that many ranks can share the verifying of what
// few wrote, and one changed tensor does not make a large file unlinkable.
inline constexpr std::uint64_t kTargetFileBytes = std::uint64_t{512} << 20;

inline constexpr std::string_view kFrozenPart = "frozen";

// Borrows the tensor's memory.
struct OutgoingPiece {
  std::string name;
  DType dtype;
  View view;
  bool frozen = false;
};

// With the tensor that each is of.
using PiecesByName = std::multimap<std::string_view, std::pair<const TensorInfo*, View>>;

struct FileRun {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

struct DataFile {
  std::string part;  // tells it from the rank's other files, the same way in every save
  bool own = false;
  std::string header;
  std::vector<View> views;
  std::uint64_t bytes = 0;
  // For a rank's share of a joint file, whose path `part` then is: where its bytes go, in order.
  std::vector<FileRun> runs;
  std::vector<std::uint32_t> sources;  // for each view, which of the outgoing pieces it is
  // Set if its bytes have the checksum of its counterpart in the last checkpoint.
  std::string known_checksum;
};

// For pieces of the tensors that all ranks share.
std::vector<DataFile> lay_out_shared(const std::vector<OutgoingPiece>& pieces);

// All of the pieces that lie in its ranges. `header` is empty on all ranks but one.
DataFile lay_out_joint(const JointFile& file, std::string header, const PiecesByName& pieces);

// The pieces that a range has, of that tensor. Throws an Error with SK_ERROR_DAMAGED if it lies
// outside the tensor or the file.
std::vector<StoredPiece> pieces_in(const JointFile& file, const JointFile::Range& range,
                                   const TensorInfo& tensor);

// For the state that only `rank` gets back. Nothing if the objects are empty.
std::vector<DataFile> lay_out_own(const State& objects, int rank);

// The metadata key under which a rank's first own file describes all of its own state.
inline constexpr const char* kOwnIndexKey = "shardkeep.own";

// Keeps a rank's own tensors from being taken for pieces of the shared ones of the same names.
std::string own_prefix(int rank);

// The whole of a tensor that is not sharded. One without elements still gets a view, so that a
// file has its name.
View whole_view(const Tensor& tensor);

}  // namespace shardkeep
