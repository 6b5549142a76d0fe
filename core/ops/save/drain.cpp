#include "ops/save/drain.h"

#include "format/file_check.h"
#include "ops/save/left_over.h"

namespace shardkeep {
namespace {

// The far commit takes new checksums of a draft, and these files have the only copy of their
// weights.
void check_joint_files(const Manifest& manifest, const Path& draft) {
  for (const Attachment& file : manifest.attached) {
    if (std::ranges::count(manifest.joint, file.path, &JointFile::path) == 0) continue;
    if (!find_damage(posix_file_system(), draft, {file.path, file.bytes, file.checksum})) continue;
    throw Error(SK_ERROR_IO, "{} has changed since it was written; check that disk", file.path);
  }
}

}  // namespace

// A repeat adds to the files of the save before it, which must therefore be in place.
bool Drain::is_for(const Job& job, const Spec& spec) {
  if (!job.tier || spec.occasion == Occasion::kTrial || spec.repeats != 0 || spec.is_bundle)
    return false;
  const Path path = spec.path;
  if (spec.is_numbered()) return path == job.config.checkpoint_dir;
  return path.parent_path() == job.config.checkpoint_dir &&
         is_numbered_name(path.filename().string());
}

Drain::~Drain() {
  try {
    if (!local_.staging.id.empty()) tier_.release(local_.staging);
  } catch (...) {
    return;
  }
}

Destination Drain::open(const Path& target) {
  if (!local_.staging.id.empty()) return local_;
  is_first_ = !tier_.has_begun();
  // Or the copies here could be those of a live job.
  if (is_first_) job_.claim(target.parent_path(), rounds_.trainer(), true);
  local_ = {target, tier_.place_of(target.filename(), random_token(kIdDigits)), tier_.newest()};
  return local_;
}

DataOutput Drain::output_to(const Destination& local) {
  local_ = local;
  return {tier_.begin(local_.staging), rounds_.rank(), local_.staging, local_.earlier,
          &job_.local_frozen_files};
}

void Drain::commit_locally(const WrittenFiles& written) {
  posix_file_system().sync_directory(local_.staging.directory);
  bytes_that_stay_ =
      rounds_.decide(written, [&](const auto& all) { return commit_on_rank_0(all); });
  tier_.note_committed(local_.staging);
  rounds_.note_committed_locally();
}

// The trainers wait until it is noted, so that several are noted in their order.
void Drain::take_over() {
  const Spec& spec = rounds_.spec();
  rounds_.release();
  local_ = {spec.path, tier_.place_of(Path(spec.path).filename(), spec.object)};
  tier_.note_committed(local_.staging);
  const FilesByWriter files =
      share_out_left_over(rounds_, tier_, local_.staging, delivery_.manifest);
  // What the dead job had uploaded under the old one may be cleared at any time.
  delivery_.manifest.id = random_token(kIdDigits);
  rounds_.note_committed_locally();
  rounds_.advance(&Request::note_all_copied);
  if (rounds_.rank() == 0) job_.claim(local_.target.parent_path(), rounds_.trainer(), true);
  deliver(files);
}

std::optional<std::uint64_t> Drain::commit_on_rank_0(const std::vector<WrittenFiles>& written) {
  delivery_.serve({});
  Manifest& manifest = delivery_.manifest;
  for (const WrittenFiles& files : written) {
    manifest.files.insert(manifest.files.end(), files.begin(), files.end());
  }
  manifest.id = local_.staging.id;
  // Only the first waits for a listing. What comes there later is in doubt either way.
  const Path run = local_.target.parent_path();
  job_.lineage.place(
      manifest, run,
      is_first_ ? job_.catalog.list(run, {.finds_lost_manifests = false}) : std::vector<Listing>());
  const Retention& retention = job_.config.retention;
  const std::string& spared = rounds_.spec().spared;
  const bool may_be_best = manifest.metrics.contains(retention.metric) ||
                           (!spared.empty() && local_.target == absolute_path(spared));
  // Rank 0 looks for an undelivered copy as it begins to close, and others may save after that.
  const bool may_be_last = rounds_.spec().ends_job || rounds_.is_closing();
  may_be_skipped_ =
      !tier_.is_milestone(manifest.step, retention.every_steps) && !may_be_best && !may_be_last;
  tier_.commit(local_.staging, manifest, !may_be_skipped_);
  const bool stays = job_.config.is_local_only && may_be_skipped_;
  return stays ? std::optional(manifest.bytes()) : std::nullopt;
}

void Drain::deliver(const FilesByWriter& written) {
  if (bytes_that_stay_) {
    rounds_.conclude();
    return delivery_.report(local_.target.filename().string() + " in checkpoint.local_dir",
                            *bytes_that_stay_);
  }
  const std::optional<Destination> far =
      rounds_.decide(Nothing(), [&](const auto&) { return open_unless_skipped(); });
  if (!far) {
    rounds_.note_skipped();
    rounds_.conclude();
    return;
  }
  WrittenFiles copied;
  for (const auto& [writer, files] : written) {
    std::ranges::move(copy_files(writer, files, *far), std::back_inserter(copied));
  }
  if (!delivery_.conclude(copied, *far)) return;
  tier_.note_delivered(local_.staging);
  if (rounds_.rank() != 0) return;
  FirstFailure only_a_precaution;
  only_a_precaution.attempt([&] { tier_.note_drained(delivery_.manifest.moment.clock); });
}

std::optional<Destination> Drain::open_unless_skipped() {
  if (rounds_.wait_to_drain(may_be_skipped_)) return std::nullopt;
  const Destination far = delivery_.open(local_.target);
  if (const Path draft = tier_.draft_of(local_.staging); posix_file_system().status(draft)) {
    using Options = std::filesystem::copy_options;
    const Path copy = delivery_.begin(far.target).make_draft();
    std::filesystem::copy(draft.parent_path(), copy.parent_path(),
                          Options::recursive | Options::copy_symlinks);
    check_joint_files(delivery_.manifest, copy);
  }
  delivery_.serve({far.staging.directory}, far.earlier.value_or(FileSet()).directory);
  return far;
}

WrittenFiles Drain::copy_files(int writer, const WrittenFiles& written, const Destination& far) {
  std::vector<DataFile> files;
  std::vector<Path> sources;
  for (const FileRecord& file : written) {
    files.push_back({part_in(file.name, writer), file.rank.has_value(), "", {}, file.bytes});
    sources.push_back(local_.staging.directory / file.name);
  }
  Writer& output = writer_.emplace(pool_, files, delivery_.output_to(far, writer),
                                   job_.write_patience_seconds());
  const auto attend = [&] {
    rounds_.report_work(output.written());
    rounds_.check();
  };
  output.copy_files(posix_file_system(), sources, attend);
  WrittenFiles copied = output.finish(attend);
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = data_file_name(far.staging.id, writer, files[i].part);
    if (std::ranges::find(copied, name, &FileRecord::name)->checksum == written[i].checksum)
      continue;
    throw Error(SK_ERROR_IO, "{} has changed since it was written; check that disk",
                sources[i].string());
  }
  return copied;
}

}  // namespace shardkeep
