// The names that Shardkeep gives to files, and those that a manifest may list.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "base/temporary_names.h"

namespace shardkeep {

inline constexpr const char* kManifestName = "shardkeep.json";

// For whoever comes upon a checkpoint. No manifest lists it, and nothing reads it.
inline constexpr const char* kReadmeName = "README-shardkeep.txt";
inline constexpr std::string_view kReadmeText =
    R"(This folder is a training checkpoint in Shardkeep's format. It resumes at any world size.

  See what it holds:    shardkeep inspect FOLDER
  Check every byte:     shardkeep verify FOLDER
  Get the model:        shardkeep export FOLDER my-model
                        That writes safetensors, with a config if it is a Hugging Face model.
  Read it in Python:    tensors = shardkeep.read("FOLDER")
  Resume training:      keeper.load("FOLDER"), accelerator.load_state("FOLDER"), or
                        trainer.train(resume_from_checkpoint="FOLDER")

shardkeep.json lists the tensors, the files and their checksums. Do not edit it, and copy the folder
as a whole.

Without Shardkeep, the safetensors library opens each shardkeep-*.safetensors file. Tensors have
names like "model/head.weight". A file may hold only a piece of one, and its DCP_SHARDING_INFO
metadata says where that piece starts. torch.distributed.checkpoint.HuggingFaceStorageReader joins
the pieces. The files named "own" hold what belongs to one rank, such as its RNG state.

If shardkeep.json lists a file under "joint", such as model.safetensors, that is the only copy of
those weights. Do not delete or edit it.
)";

// In a directory without a manifest, it says that the data files there are no damaged checkpoint.
// It is empty while a first one is moved in, and is the old manifest while one is pruned.
inline constexpr const char* kTombstoneName = "_shardkeep-absent.json";

inline constexpr const char* kCommitLockName = "_shardkeep-commit.lock";

bool is_scratch_name(std::string_view name);

// The id makes the name unique, so that a new checkpoint's files can lie beside an old one's.
std::string data_file_name(std::string_view id, int rank, std::string_view part);
// The rank and the part. Nothing for any other name.
std::optional<std::pair<int, std::string_view>> split_data_file_name(std::string_view name);
// What tells that file from the rank's others. Empty if it is not that rank's.
std::string part_in(std::string_view name, int rank);
bool is_data_file_name(std::string_view name);

// The directory in a checkpoint where its attachments wait, from before the commit point until they
// are in place.
std::string pending_name(std::string_view id);
bool is_pending_name(std::string_view name);

// The id in the name of a data file or of a pending directory. Empty for any other.
std::string id_in(std::string_view name);
// Beside a checkpoint in a bucket, it says that the files with that id are being written or
// removed.
std::string marker_name(std::string_view id);

// Any of the above.
bool is_reserved_name(std::string_view name);

// Whether a listing looks into a file of that name. Doing so for all would cost a bucket requests,
// and make an archive fetch a user's data from tape.
bool may_name_a_bundle(std::string_view name);

// For a message: "'model'", and for an adapter's own object what it is, such as "the RNG state".
std::string show_object(std::string_view name);

inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::size_t kMaxAttachmentPathBytes = 2048;
inline constexpr std::size_t kMaxAttachmentDepth = 64;

// Relative, in its one spelling, with no "..", within the limits, and not under a reserved name.
bool is_attachment_path(std::string_view path);

}  // namespace shardkeep
