// A local folder with a checkpoint's manifest and its hooks' files, for a trainer's own code, which
// reads by path.
#pragma once

#include <memory>
#include <string>

#include "reading/checkpoint.h"
#include "staging/scratch.h"

namespace shardkeep {

class Mirror {
 public:
  // It has the hooks' files that match `needed`. If this rank `sees_original`, it lies beside that
  // where it may, so that hard links spare the copies, and it leads on to all else that is there.
  Mirror(const Checkpoint& checkpoint, const std::string& needed, bool sees_original);

  // Throws an Error with SK_ERROR_DAMAGED if any of the hooks' files that it has was altered.
  void verify(const Manifest& manifest) const;

  // It has the checkpoint's name.
  const Path& path() const { return path_; }

 private:
  const std::unique_ptr<Scratch> scratch_;
  const Path path_;
};

}  // namespace shardkeep
