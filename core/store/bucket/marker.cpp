#include "store/bucket/marker.h"

#include "base/thread.h"
#include "system/process.h"

namespace shardkeep {
namespace {

// Of a job on another host that holds no claim, only time tells that it is dead.
constexpr double kLongestSaveSeconds = 6 * 3600;

void in_parallel(const Names& items, const std::function<void(const std::string&)>& action) {
  if (!items.empty()) share_out(items, std::min(items.size(), kParallelRequests) - 1, action);
}

bool has_ended(const Marker& marker) {
  return marker.state == Marker::State::kRevoked ||
         find_whereabouts(marker.identity) == Whereabouts::kEnded ||
         unix_seconds() - marker.time > kLongestSaveSeconds;
}

}  // namespace

Marker Marker::begin(const FileSet& files, State state) {
  return {state, files.directory.filename(), files.id, process_identity(), unix_seconds()};
}

std::string Marker::encode() const {
  return Json::array({state, name, id, identity, time, replaced, attached})
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::optional<Marker> Marker::decode(const std::string& text) {
  try {
    const Json row = parse_json(text, SK_ERROR_DAMAGED);
    Marker marker{row.at(0), row.at(1), row.at(2), row.at(3), row.at(4), row.at(5), row.at(6)};
    const bool stays_inside = is_attachment_path(marker.name) &&
                              marker.name.find('/') == std::string::npos &&
                              std::ranges::all_of(marker.attached, is_attachment_path);
    return stays_inside && is_id(marker.id) ? std::optional(std::move(marker)) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Path marker_path(const FileSet& files) {
  return files.directory.parent_path() / marker_name(files.id);
}

void remove_files(Bucket& bucket, const Path& directory, const Names& paths) {
  in_parallel(paths, [&](const std::string& path) { bucket.remove_file(directory / path); });
}

void place_attachments(Bucket& bucket, const Path& checkpoint, const Manifest& manifest,
                       const Bucket::Tree& tree) {
  const Path pending = pending_name(manifest.id);
  Names stale = manifest.superseded;
  std::erase_if(stale, [&](const std::string& path) { return !tree.contains(path); });
  remove_files(bucket, checkpoint, stale);
  Names waiting;
  for (const Attachment& file : manifest.attached) {
    if (tree.contains(pending / file.path)) waiting.push_back(file.path);
  }
  in_parallel(waiting, [&](const std::string& path) {
    bucket.move(checkpoint / pending / path, checkpoint / path);
  });
  bucket.tidy(checkpoint / pending);
}

void remove_ids(Bucket& bucket, const Path& checkpoint, const Names& ids,
                const Bucket::Tree& tree) {
  Names doomed;
  for (const auto& [path, status] : tree) {
    if (std::ranges::count(ids, id_in(path.substr(0, path.find('/')))) > 0) doomed.push_back(path);
  }
  remove_files(bucket, checkpoint, doomed);
}

void abort_uploads_of(Bucket& bucket, const FileSet& files) {
  FirstFailure lacks_permission;
  lacks_permission.attempt(
      [&] { bucket.abort_uploads(files.directory / ("shardkeep-" + files.id)); });
}

void settle(Bucket& bucket, const Path& run, const Marker& marker) {
  const Path checkpoint = run / marker.name;
  // First, so that no rank can finish one after the listing.
  if (marker.state != Marker::State::kRemoving) abort_uploads_of(bucket, {checkpoint, marker.id});
  const Bucket::Tree tree = bucket.list_tree(checkpoint);
  std::optional<Manifest> manifest;
  if (tree.contains(kManifestName)) {
    // One that cannot be read may be this one, whose files must then stay.
    manifest = marker.state == Marker::State::kCommitting
                   ? read_manifest(bucket, checkpoint)
                   : read_manifest_if_sound(bucket, checkpoint);
  }
  if (manifest && manifest->id == marker.id) {
    place_attachments(bucket, checkpoint, *manifest, tree);
    remove_ids(bucket, checkpoint, marker.replaced, tree);
  } else {
    remove_ids(bucket, checkpoint, {marker.id}, tree);
  }
  if (!tree.contains(kManifestName)) {
    Names rest = marker.attached;
    rest.emplace_back(kReadmeName);
    std::erase_if(rest, [&](const std::string& path) { return !tree.contains(path); });
    remove_files(bucket, checkpoint, rest);
  }
  bucket.tidy(checkpoint);
  bucket.remove_file(marker_path({checkpoint, marker.id}));
}

void Unsettled::add(const Path& run, const Marker& marker, bool may_yet_commit) {
  const std::lock_guard lock(mutex_);
  by_id_[marker.id] = {run, marker, may_yet_commit};
}

bool Unsettled::has(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return by_id_.contains(id);
}

void Unsettled::settle_beside(Bucket& bucket, const Path& checkpoint) {
  const std::lock_guard lock(mutex_);
  std::erase_if(by_id_, [&](const auto& one) {
    const auto& [run, marker, may_yet_commit] = one.second;
    const bool is_due =
        may_yet_commit ? run / marker.name == checkpoint : run == checkpoint.parent_path();
    if (is_due) settle(bucket, run, marker);
    return is_due;
  });
}

void clear_markers(Bucket& bucket, const Path& run, const DeadJob& dead) {
  FirstFailure failure;
  for (const std::string& name : bucket.list(run)) {
    const std::string id =
        is_scratch_name(name) ? name.substr(kScratchPrefix.size(), kIdDigits) : "";
    if (!is_id(id) || name != marker_name(id)) continue;
    failure.attempt([&] {
      const std::optional<Bucket::Record> record = bucket.get(run / name, kMaxMarkerBytes);
      std::optional<Marker> marker = record ? Marker::decode(record->content) : std::nullopt;
      if (!marker || marker->id != id || !(marker->identity == dead || has_ended(*marker))) return;
      // A job that has lost its claim may only be frozen, and about to write its manifest.
      if (marker->state == Marker::State::kCommitting && !has_ended(*marker) &&
          !find_commit(bucket, run / marker->name, id)) {
        return;
      }
      if (marker->state == Marker::State::kWriting) {
        marker->state = Marker::State::kRevoked;
        if (!bucket.put_if(run / name, marker->encode(), record)) return;
      }
      settle(bucket, run, *marker);
    });
  }
  failure.raise();
}

bool revoke_marker(Bucket& bucket, const FileSet& files) {
  while (true) {
    const std::optional<Bucket::Record> record = bucket.get(marker_path(files), kMaxMarkerBytes);
    std::optional<Marker> marker = record ? Marker::decode(record->content) : std::nullopt;
    if (marker && marker->state == Marker::State::kRevoked) return true;
    if (marker && marker->state != Marker::State::kWriting) return false;
    // With none, the save has ended, or rank 0 has yet to write it.
    const Marker revoked = Marker::begin(files, Marker::State::kRevoked);
    if (bucket.put_if(marker_path(files), revoked.encode(), record)) return true;
  }
}

}  // namespace shardkeep
