// The save of a checkpoint that is one file.
#pragma once

#include "staging/scratch.h"

namespace shardkeep {

// All ranks write that file in a directory within `parent`. Its commit point is a rename to the
// target, unless a store has another way to `publish` it.
class BundleSave : public Transaction {
 public:
  // `stored` has the target, and `local` has `parent`.
  BundleSave(Files& stored, Path target, FileSystem& local, const Path& parent);

  const Path& target() const override { return target_; }
  FileSet files() const override { return {scratch_.path(), scratch_.id()}; }
  Path make_draft() override;
  void commit(Manifest& manifest, bool adds) override;
  bool has_committed() override;
  void remove_replaced(const Manifest&) override {}

 private:
  // Makes that file the target, durably.
  virtual void publish(const Path& staged);
  Path draft() const { return scratch_.path() / kDraftParent / target_.filename(); }

  Files& stored_;
  const Path target_;
  FileSystem& local_;
  const Scratch scratch_;
};

}  // namespace shardkeep
