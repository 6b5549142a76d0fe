#pragma once

#include <map>
#include <optional>

#include "io/files.h"
#include "io/posix_descriptor.h"

namespace shardkeep {

// Takes each byte once, in any order, for a file that takes them only in order. What comes early
// waits in a temporary file, which is written in order too, since $TMPDIR may be on the same mount.
class OrderedOutput final : public OutputFile {
 public:
  explicit OrderedOutput(OutputFile& inner) : inner_(inner) {}

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override;
  // Leaves the inner file to its owner.
  void finish() override;

 private:
  // Of equal size and at equal distances, as a column shard's rows are. They adjoin in the spill.
  struct Runs {
    std::uint64_t spilled_at;
    std::uint64_t bytes;
    std::uint64_t stride = 0;
    std::uint64_t count = 1;
    std::uint64_t passed_on = 0;
  };

  void hold(std::uint64_t offset, const void* data, std::size_t bytes);
  void note_early(std::uint64_t offset, std::size_t bytes);
  void pass_on_first();

  OutputFile& inner_;
  std::uint64_t written_ = 0;
  std::map<std::uint64_t, Runs> early_;  // by the offset of the first that still waits
  std::uint64_t last_early_ = 0;         // the key of those that the spill ends with
  std::uint64_t spilled_ = 0;
  std::optional<Descriptor> spill_;
};

}  // namespace shardkeep
