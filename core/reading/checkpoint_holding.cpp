// Keeping a checkpoint's files readable beside a job that may prune or replace it.
#include <array>

#include "base/checksum.h"
#include "format/bundle.h"
#include "io/url.h"
#include "reading/checkpoint.h"

namespace shardkeep {

std::unique_ptr<Checkpoint> Checkpoint::hold(Store& store, const Path& path, bool anchors,
                                             Extent extent) {
  Files& files = store.files();
  // It costs two requests, so a reader that is quick enough takes none.
  std::shared_ptr<void> lease = anchors && has_been_overtaken() ? store.lease(path) : nullptr;
  // In a bucket, one request then tells of all its files.
  std::unique_ptr<Files> listed = is_url(path) ? store.snapshot(path, false) : nullptr;
  Files& first = listed ? *listed : files;
  const std::optional<FileStatus> before = first.status(path / kManifestName);
  std::unique_ptr<Checkpoint> checkpoint = before ? nullptr : hold_bundle(store, path, anchors);
  if (checkpoint) return checkpoint;
  try {
    checkpoint.reset(new Checkpoint(files, path, read_manifest(first, path)));
  } catch (const Error&) {
    const bool is_gone = !before && !Catalog(files).look_at(path);
    if (is_gone || files.status(path / kManifestName) != before) throw taken_away(path);
    throw;
  }
  checkpoint->arrived_ns_ = before.value_or(FileStatus()).changed_ns;
  checkpoint->lease_ = std::move(lease);
  checkpoint->snapshot_ = std::move(listed);
  // Data files have its id in their names, so they cannot be another's.
  if (checkpoint->snapshot_ && checkpoint->manifest_.attached.empty() && checkpoint->hold_files()) {
    return checkpoint;
  }
  checkpoint->held_.reset();
  checkpoint->snapshot_ = store.snapshot(path, true);
  checkpoint->hold_files(is_url(path) ? Extent::kAll : extent);
  // Otherwise a file that is missing, or has a hook's name, would say nothing of this checkpoint.
  if (!checkpoint->is_current()) throw taken_away(path);
  if (!anchors) return checkpoint;
  if (!checkpoint->holds_all_ && !checkpoint->held_->open(path / kManifestName)->outlasts_removal())
    checkpoint->hold_all();
  checkpoint->held_->anchor(store);
  return checkpoint;
}

// Null if that is none.
std::unique_ptr<Checkpoint> Checkpoint::hold_bundle(Store& store, const Path& path, bool anchors) {
  std::unique_ptr<Bundle> bundle = Bundle::find(store.files(), path);
  if (!bundle) return nullptr;
  std::unique_ptr<Checkpoint> checkpoint(
      new Checkpoint(store.files(), path, read_manifest(*bundle, path)));
  checkpoint->arrived_ns_ = bundle->status(path / kManifestName).value_or(FileStatus()).changed_ns;
  const std::array whole{&bundle->whole()};
  checkpoint->snapshot_ = std::move(bundle);
  checkpoint->hold_files();
  if (anchors) checkpoint->held_->keep(store.anchor(path, whole));
  return checkpoint;
}

// Returns whether it has found every data file that it has looked for.
bool Checkpoint::hold_files(Extent extent) {
  held_ = std::make_unique<HeldFiles>(snapshot_ ? *snapshot_ : files_, path_);
  held_->make_room(manifest_.joint.size() + 1);
  held_->hold(kManifestName);
  // These have pieces of every rank.
  for (const JointFile& file : manifest_.joint) hold_attachment(file.path);
  const bool has_all = extent == Extent::kAsNeeded || hold_rest();
  Checksum sum;
  for (const auto& [name, stamp] : held_->stamps()) sum.add(&stamp, sizeof stamp);
  stamp_ = sum.value();
  return has_all;
}

bool Checkpoint::hold_rest() {
  holds_all_ = true;
  held_->make_room(manifest_.files.size() + manifest_.attached.size());
  bool has_all = true;
  for (const FileRecord& file : manifest_.files) has_all = held_->hold(file.name) && has_all;
  for (const Attachment& file : manifest_.attached) {
    if (file.is_regular()) hold_attachment(file.path);
  }
  return has_all;
}

// In the order in which a commit moves it.
void Checkpoint::hold_attachment(const std::string& path) {
  if (!held_->hold(pending_name(manifest_.id) + '/' + path)) held_->hold(path);
}

void Checkpoint::hold_all() {
  if (!held_ || holds_all_) return;
  hold_rest();
  if (!is_current()) throw taken_away(path_);
}

// Some rank has verified them.
void Checkpoint::hold_each(const FileRecords& files) {
  if (!held_ || holds_all_) return;
  held_->make_room(files.size());
  for (const FileRecord* file : files) {
    if (held_->hold(file->name)) continue;
    if (files_.status(path_ / file->name)) files_.open(path_ / file->name);  // which says why
    throw taken_away(path_);
  }
}

HeldFiles::Stamps Checkpoint::hold_files_of(const std::vector<WantedBox>& reads) {
  if (!held_ || is_url(path_)) return {};
  hold_each(find_files(reads));
  HeldFiles::Stamps stamps = held_->stamps();
  for (auto& [name, its] : stamps) name ^= stamp();  // another copy has other files
  return stamps;
}

bool Checkpoint::is_current() const { return find_commit(files_, path_, manifest_.id).has_value(); }

void Checkpoint::check_unchanged() const {
  if (held_) held_->check_unchanged();
}

void Checkpoint::check_present() const {
  if (held_) held_->check_present();
}

}  // namespace shardkeep
