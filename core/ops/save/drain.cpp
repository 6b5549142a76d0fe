#include "ops/save/drain.h"

namespace shardkeep {
namespace {

// All ranks of a host try, and what stays goes with the next job's first save.
void remove_copies(const std::vector<Path>& directories) {
  FirstFailure ignored;
  for (const Path& one : directories) ignored.attempt([&] { posix_file_system().remove(one); });
}

}  // namespace

// A repeat adds to the files of the save before it, which must therefore be in place.
bool Drain::is_for(const Job& job, const Spec& spec) {
  if (!job.tier || spec.occasion == Occasion::kTrial || spec.repeats != 0) return false;
  const Path path = spec.path;
  if (spec.is_numbered()) return path == job.config.checkpoint_dir;
  return path.parent_path() == job.config.checkpoint_dir &&
         is_numbered_name(path.filename().string());
}

Drain::~Drain() {
  try {
    if (!local_.staging.id.empty()) remove_copies(tier_.release(local_.staging.id));
  } catch (...) {
    return;
  }
}

Destination Drain::open(const Path& target) {
  if (!local_.staging.id.empty()) return local_;
  // Or the copies here could be those of a live job.
  if (!tier_.newest()) job_.claim(target.parent_path(), rounds_.trainer(), true);
  local_ = {target, tier_.place_of(target.filename(), random_token(kIdDigits)), tier_.newest()};
  return local_;
}

DataOutput Drain::output_to(const Destination& local) {
  local_ = local;
  create_directories(posix_file_system(), local_.staging.directory);
  return {posix_file_system(), rounds_.rank(), local_.staging, local_.earlier};
}

void Drain::commit_locally(const WrittenFiles& written) {
  posix_file_system().sync_directory(local_.staging.directory);
  rounds_.decide(written, [&](const auto& all) { commit_on_rank_0(all); });
  const std::vector<Path> spent = tier_.note_committed(local_.staging);
  rounds_.note_committed_locally();
  remove_copies(spent);
}

void Drain::commit_on_rank_0(const std::vector<WrittenFiles>& written) {
  delivery_.serve({});
  Manifest& manifest = delivery_.manifest;
  for (const WrittenFiles& files : written) {
    manifest.files.insert(manifest.files.end(), files.begin(), files.end());
  }
  manifest.id = local_.staging.id;
  // Only the first waits for a listing. What comes there later is in doubt either way.
  const Path run = local_.target.parent_path();
  job_.lineage.place(manifest, run,
                     tier_.newest() ? std::vector<Listing>()
                                    : job_.catalog.list(run, {.finds_lost_manifests = false}));
  tier_.commit(local_.staging, manifest);

  const Retention& retention = job_.config.retention;
  const bool may_be_best = manifest.metrics.contains(retention.metric);
  may_be_skipped_ = !tier_.is_milestone(manifest.step, retention.every_steps) && !may_be_best;
}

void Drain::deliver(const WrittenFiles& written) {
  const std::optional<Destination> far =
      rounds_.decide(Nothing(), [&](const auto&) { return open_unless_skipped(); });
  if (!far) {
    rounds_.note_skipped();
    rounds_.conclude();
  } else if (delivery_.conclude(copy_files(written, *far), *far) && rounds_.rank() == 0) {
    FirstFailure only_a_precaution;
    only_a_precaution.attempt([&] { tier_.note_drained(delivery_.manifest.moment.clock); });
  }
}

std::optional<Destination> Drain::open_unless_skipped() {
  if (rounds_.wait_to_drain(may_be_skipped_)) return std::nullopt;
  const Destination far = delivery_.open(local_.target);
  if (const Path draft = tier_.draft_of(local_.staging); posix_file_system().status(draft)) {
    using Options = std::filesystem::copy_options;
    std::filesystem::copy(draft.parent_path(),
                          delivery_.begin(far.target).make_draft().parent_path(),
                          Options::recursive | Options::copy_symlinks);
  }
  delivery_.serve({far.staging.directory}, far.earlier.value_or(FileSet()).directory);
  return far;
}

WrittenFiles Drain::copy_files(const WrittenFiles& written, const Destination& far) {
  DataOutput output = delivery_.output_to(far);
  WorkDone work;
  for (const FileRecord& file : written) work.of += file.bytes;
  for (const FileRecord& file : written) {
    const Path path = local_.staging.directory / file.name;
    output.begin(part_in(file.name, rounds_.rank()), file.rank.has_value(), file.bytes);
    posix_file_system().open(path)->scan(0, file.bytes, [&](std::span<const std::byte> run) {
      output.append(run);
      work.bytes += run.size();
      rounds_.report_work(work);
      rounds_.check();
    });
    if (output.end().checksum == file.checksum) continue;
    throw Error(SK_ERROR_IO, "{} has changed since it was written; check that disk", path.string());
  }
  return output.finish();
}

}  // namespace shardkeep
