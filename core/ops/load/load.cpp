#include "ops/load/load.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "format/data_files.h"
#include "io/url.h"
#include "ops/load/left_out.h"
#include "ops/load/local_copy.h"
#include "ops/load/match.h"
#include "ops/load/strategy_states.h"
#include "pretrained/pretrained.h"
#include "reading/read.h"
#include "state/abi_state.h"
#include "state/batches.h"
#include "state/copy.h"
#include "state/own_replicas.h"

namespace shardkeep {

namespace {

struct HeldReport {
  HeldFiles::Stamps stamps;
  bool may_be_lost = false;
  SHARDKEEP_FIELDS(stamps, may_be_lost)
};

// One rank has verified each file, and the others that read it may have opened it only since.
bool hold_the_same_files(const std::vector<HeldReport>& reports) {
  std::unordered_map<std::uint64_t, std::uint64_t> firsts;
  return std::ranges::all_of(reports, [&](const HeldReport& report) {
    return std::ranges::all_of(report.stamps, [&](const auto& file) {
      return firsts.insert(file).first->second == file.second;
    });
  });
}

// Those that this rank would write again.
KnownFiles find_frozen_files(Checkpoint& checkpoint, int rank, int ranks) {
  const bool has_sums = checkpoint.is_read_by_range();
  if (!has_sums && (is_url(checkpoint.path()) || checkpoint.manifest().ranks != ranks)) return {};
  std::vector<const FileRecord*> frozen;
  for (const FileRecord& file : checkpoint.manifest().files) {
    if (part_in(file.name, rank).starts_with(kFrozenPart)) frozen.push_back(&file);
  }
  KnownFiles known;
  FirstFailure costs_only_a_write;
  costs_only_a_write.attempt([&] {
    std::vector<ChunkSums> sums =
        has_sums ? checkpoint.fetch_sums(frozen) : std::vector<ChunkSums>(frozen.size());
    for (std::size_t i = 0; i < frozen.size(); ++i) {
      const FileStamp stamp = checkpoint.files().open(checkpoint.path() / frozen[i]->name)->stamp();
      known[frozen[i]->name] = {stamp, frozen[i]->checksum, std::move(sums[i])};
    }
  });
  return known;
}

// A bucket is listed while the load goes on.
std::future<std::vector<Listing>> list_beside(Catalog& catalog, const Path& checkpoint) {
  const std::launch when = is_url(checkpoint) ? std::launch::async : std::launch::deferred;
  return std::async(when, [&catalog, directory = checkpoint.parent_path()] {
    try {
      return catalog.list(directory, {.finds_lost_manifests = false});
    } catch (const Error&) {
      return std::vector<Listing>();  // what cannot be listed is not set aside
    }
  });
}

}  // namespace

Load::Result Load::run(const std::optional<Path>& path, const std::optional<Names>& only,
                       Found& found) {
  rounds_.wait_for_others([](const Request&) { return true; });
  Result result;
  if (restore_pretrained(path, only)) {
    rounds_.conclude();
    return result;
  }
  const bool resumes = std::any_of(tracked_.begin(), tracked_.end(), [&](const Object& object) {
    return object.kind == SK_KIND_OPTIMIZER &&
           (!only || std::count(only->begin(), only->end(), object.name) > 0);
  });
  if (resumes && !path && job_.claims) job_.claim(job_.config.checkpoint_dir, rounds_.trainer());
  // A framework names what it has found, which its user may have asked for as the newest.
  const bool is_found = path == found.original;
  const std::string hooks_id = std::exchange(found.id_read_by_hooks, "");
  bool has_choice = take_found(path, found, !hooks_id.empty());
  bool has_offered = false;
  std::vector<ObjectInfo> objects;
  const auto is_named = [&] { return is_found ? found.is_named : choice_.is_named; };
  std::future<std::vector<Listing>> beside;
  retry_if_taken_away([&] {
    if (!std::exchange(has_choice, false)) choose_checkpoint(job_, rounds_, path, choice_);
    if (!choice_.checkpoint) {
      if (overwritten_) throw Error(SK_ERROR_IO, "its checkpoint was removed; load again");
      return;
    }
    if (is_found && !hooks_id.empty() && hooks_id != choice_.checkpoint->manifest().id) {
      refuse_files_of_hooks(found);
    }
    if (rounds_.rank() == 0 && resumes && is_named()) {
      beside = list_beside(job_.catalog, choice_.checkpoint->path());
    }
    objects = choose_objects(*choice_.checkpoint, only);
    read_on_all(rounds_, choice_, choice_.checkpoint->path(), [&] {
      if (receiver_.begin_again == nullptr) choice_.checkpoint->hold_all();
    });
    const Manifest& manifest = choice_.checkpoint->manifest();
    add_strategy_states(objects, tracked_, resumes || !only ? &manifest : nullptr);
    own_replica_ = resumes_own_replicas(rounds_, *choice_.checkpoint, objects, tracked_, resumes)
                       ? std::optional(find_own_replica(choice_.checkpoint->index()))
                       : std::nullopt;
    if (std::exchange(has_offered, true)) begin_again(receiver_);
    restore(*choice_.checkpoint, objects,
            {manifest.step, manifest.ranks, rounds_.rank() % manifest.ranks});
  });
  if (rounds_.rank() == 0 && path && only && !resumes) warn_of_model_beside(*path);
  if (rounds_.rank() == 0) note_descent(resumes, is_named(), std::move(beside));
  found.is_named = true;
  if (Checkpoint* const checkpoint = choice_.checkpoint.get()) {
    warn_of_other_ranks(*checkpoint, objects);
    if (!only) result.step = checkpoint->manifest().step;
    for (const ObjectInfo& object : objects) {
      if (object.kind == SK_KIND_OPTIMIZER) result.steps[object.name] = object.steps;
    }
    for (const ObjectInfo& saved : checkpoint->manifest().objects) {
      const auto is_it = [&](const ObjectInfo& object) { return object.name == saved.name; };
      if (only || saved.name.starts_with('@') || std::any_of(objects.begin(), objects.end(), is_it))
        continue;
      result.untracked.push_back(saved.name);
    }
    job_.set_latest({checkpoint->path(), checkpoint->manifest().id});
    job_.frozen_files = find_frozen_files(*checkpoint, rounds_.rank(), rounds_.ranks());
    result.left_over = find_left_over(job_, rounds_, *checkpoint);
  }
  rounds_.conclude();
  return result;
}

bool Load::take_found(const std::optional<Path>& path, Found& found, bool was_read_by_hooks) {
  std::unique_ptr<Checkpoint> checkpoint = std::move(found.checkpoint);
  if (path != found.original) checkpoint.reset();
  // Without a mirror, hooks may have found no files, or those of the one that has taken its place.
  const bool is_lost =
      checkpoint && was_read_by_hooks && !found.mirror && !checkpoint->is_current();
  if (!rounds_.decide(!is_lost, are_all_true)) refuse_files_of_hooks(found);
  if (!rounds_.decide(checkpoint != nullptr, are_all_true)) return false;
  choice_.checkpoint = std::move(checkpoint);
  return true;
}

void Load::refuse_files_of_hooks(const Found& found) {
  job_.has_met_a_save = true;
  throw Error(SK_ERROR_IO, "{} was saved over or pruned while its files were read; load it again",
              found.original.string());
}

bool Load::restore_pretrained(const std::optional<Path>& path, const std::optional<Names>& only) {
  const Path located = path ? job_.home.locate(*path) : Path();
  State wanted = tracked_;
  std::erase_if(wanted, [&](const Object& one) {
    return only ? std::ranges::count(*only, one.name) == 0 : one.name.starts_with('@');
  });
  const bool is_one_model = wanted.size() == 1 && wanted[0].kind == SK_KIND_MODEL;
  // A resume from a bucket should not wait for a request that could only improve an error.
  const bool may_be = path && (is_one_model || !is_url(located));
  if (rounds_.decide(!may_be || !is_pretrained(job_.files, located), are_all_true)) return false;
  if (!path || !is_one_model) {
    throw Error(SK_ERROR_MISMATCH,
                "{} has only a model's weights. On all ranks, load it into one model, as with "
                "only=[\"model\"], or convert it with `shardkeep import`",
                located.string());
  }
  WeightSet set(job_.files, choose_weight_set(job_.files, located));
  set.require_sound();
  Pretrained source(std::move(set), wanted[0].name, job_.files);
  std::vector<ObjectInfo> objects{{wanted[0].name, SK_KIND_MODEL, "pretrained"}};
  add_strategy_states(objects, tracked_, nullptr);
  restore(source, objects, {0, 1, 0});
  return true;
}

// Trainer's output_dir has both, and from_pretrained would take the other.
void Load::warn_of_model_beside(const Path& path) {
  if (!choice_.checkpoint || choice_.is_named) return;
  if (!has_model_files(job_.files, job_.home.locate(path))) return;
  rounds_.trainer().log(
      SK_LOG_WARNING,
      fmt::format("{} stands for {}; for the safetensors beside that, name their file or index",
                  path.string(), choice_.checkpoint->path().filename().string()));
}

void Load::note_descent(bool resumes, bool is_named, std::future<std::vector<Listing>> beside) {
  const Checkpoint* const checkpoint = choice_.checkpoint.get();
  if (checkpoint != nullptr) job_.lineage.add(checkpoint->manifest());
  if (checkpoint != nullptr && !resumes) job_.lineage.note_start(checkpoint->path().parent_path());
  if (!resumes) return;
  if (checkpoint == nullptr || !is_named) return job_.lineage.note_resume();
  job_.lineage.note_rollback(checkpoint->manifest(), checkpoint->path().parent_path(),
                             beside.get());
}

Found Load::find(const Path& path, const std::string& needed) {
  rounds_.wait_for_others([](const Request&) { return true; });
  Found found;
  retry_if_taken_away([&] {
    choose_checkpoint(job_, rounds_, path, choice_);
    const Checkpoint& checkpoint = *choice_.checkpoint;
    found = {.original = checkpoint.path(), .is_named = choice_.is_named};
    const bool is_read = !needed.empty() && !checkpoint.manifest().attached.empty();
    if (is_read) found.id_read_by_hooks = checkpoint.manifest().id;
    const Path run = found.original.parent_path();
    const bool may_move = rounds_.decide(Nothing(), [&](const auto&) {
      if (!is_read || is_url(run)) return false;
      if (job_.files.status(found.original / pending_name(checkpoint.manifest().id))) return true;
      return !job_.holds(run) &&
             (job_.has_met_a_save || job_.store->find_claimant(run).value_or(Claimant()).is_alive);
    });
    read_on_all(rounds_, choice_, found.original, [&] {
      const bool is_elsewhere = choice_.remote || is_url(found.original);
      if (!is_elsewhere && !may_move) return;
      choice_.checkpoint->hold_all();
      found.mirror = std::make_unique<Mirror>(checkpoint, needed, !is_elsewhere);
      if (checkpoint.is_read_by_range() && job_.config.verifies_hook_files) {
        found.mirror->verify(checkpoint.manifest());
      }
    });
  });
  rounds_.conclude();
  choice_.server.reset();
  if (!choice_.remote) found.checkpoint = std::move(choice_.checkpoint);
  return found;
}

std::vector<ObjectInfo> Load::choose_objects(const Checkpoint& checkpoint,
                                             const std::optional<Names>& only) const {
  std::vector<ObjectInfo> chosen;
  for (const Object& object : tracked_) {
    if (only && std::count(only->begin(), only->end(), object.name) == 0) continue;
    if (!model_of_strategy_state(object.name).empty()) continue;
    const ObjectInfo* saved = checkpoint.manifest().find_object(object.name);
    if (saved != nullptr && saved->kind == object.kind) {
      chosen.push_back(*saved);
    } else if (saved != nullptr) {
      throw Error(SK_ERROR_MISMATCH,
                  "'{}' is another kind of object in {}; track the same kind under that name, or "
                  "leave it out with load(only=[...])",
                  object.name, checkpoint.path().string());
    } else if (!object.name.starts_with('@')) {
      Names names;
      for (const ObjectInfo& info : checkpoint.manifest().objects) {
        if (!info.name.starts_with('@')) names.push_back(info.name);
      }
      throw Error(SK_ERROR_MISMATCH,
                  "'{}' is tracked but is not in {}, which has {}. To load only some objects, name "
                  "them with load(only=[...])",
                  object.name, checkpoint.path().string(), list_names(names));
    }
  }
  return chosen;
}

std::vector<WantedBox> Load::match(TensorSource& checkpoint, const std::vector<ObjectInfo>& objects,
                                   const Origin& origin, std::deque<Object>& destinations) {
  std::vector<WantedBox> reads;
  std::optional<Index> with_own_replica;
  if (own_replica_) with_own_replica.emplace(checkpoint.index()).merge(*own_replica_, true);
  // Models go first: where one does not match, its optimizer's complaint would say less.
  for (const bool models : {true, false}) {
    std::vector<ObjectInfo> offered = objects;
    std::erase_if(offered,
                  [&](const auto& info) { return (info.kind == SK_KIND_MODEL) != models; });
    const Index& index = with_own_replica ? *with_own_replica : checkpoint.index();
    State wanted = ask_for_destinations(receiver_, index, offered, origin);
    rounds_.wait_for_devices_with(wanted);
    UnheldKeys unheld;
    PieceSums sums;
    for (Object& given : wanted) {
      Object& object = destinations.emplace_back(std::move(given));
      checkpoint.suit(object);
      std::ranges::move(take_piece_sums(object), std::back_inserter(sums));
      const auto saved = std::ranges::find(offered, object.name, &ObjectInfo::name);
      if (saved != offered.end())
        check_layout(checkpoint, *saved, origin.ranks, rounds_.ranks(), object);
      if (own_replica_) {
        const Object own = redirect_to_own_replica(object, *own_replica_);
        check_match(checkpoint, own);
        for (const Tensor& tensor : own.tensors) {
          reads.push_back({checkpoint.find(tensor.info.name), tensor.views[0]});
        }
      }
      unheld[object.name] = check_match(checkpoint, object);
      for (HeldPiece& piece : job_.dispatcher.choose(object).plan_load(object)) {
        reads.push_back({checkpoint.find(piece.tensor->info.name), std::move(piece.view)});
      }
    }
    if (!models) continue;
    unheld =
        rounds_.decide(unheld, [&](const auto& all) { return check_all_held(checkpoint, all); });
    for (const Object& model : destinations)
      check_only_shards_unheld(checkpoint, model, unheld[model.name]);
    rounds_.decide(sums, check_piece_sums);
  }
  for (Object& object : destinations) object = object.only({});
  return reads;
}

// Returns whether another job could still take them away in the middle of the reads.
bool Load::hold_files(TensorSource& checkpoint, const std::vector<WantedBox>& reads) {
  if (is_url(checkpoint.path())) {
    const bool is_own = rounds_.decide(
        Nothing(), [&](const auto&) { return job_.holds(checkpoint.path().parent_path()); });
    return choice_.checkpoint && !is_own;
  }
  const auto hold = [&] {
    return HeldReport{checkpoint.hold_files_of(reads), checkpoint.may_be_lost()};
  };
  const std::optional<bool> may_go =
      decide_unless_taken_away(rounds_, checkpoint.path(), hold,
                               [&](const std::vector<HeldReport>& all) -> std::optional<bool> {
                                 if (!hold_the_same_files(all)) return std::nullopt;
                                 return std::ranges::any_of(all, &HeldReport::may_be_lost) &&
                                        !job_.holds(checkpoint.path().parent_path());
                               });
  if (!may_go) throw taken_away(checkpoint.path());
  return *may_go;
}

// A job that only saves over one name claims nothing, so only the checkpoint's age tells of it.
bool Load::may_have_live_job(const Path& checkpoint) const {
  if (job_.store->find_claimant(checkpoint.parent_path()).value_or(Claimant()).is_alive)
    return true;
  if (is_numbered_name(checkpoint.filename().string()) || is_url(checkpoint)) return false;
  std::optional<FileStatus> manifest = job_.files.status(checkpoint / kManifestName);
  if (!manifest) manifest = job_.files.status(checkpoint);  // it is one file
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return !manifest || now - std::chrono::nanoseconds(manifest->modified_ns) < std::chrono::hours(1);
}

// In a bucket, a part that does not fit in the pool goes through a disk only if it must.
bool Load::needs_spool(const TensorSource& exposed) const {
  if (!is_url(exposed.path())) return true;
  if (choice_.checkpoint->is_fetched_whole()) return false;
  return !is_numbered_name(exposed.path().filename().string()) || may_have_live_job(exposed.path());
}

// With no room it reads straight into the model, if that is safe or has already begun.
std::optional<Spool> Load::make_spool(const TensorSource& checkpoint,
                                      std::span<const WantedBox> reads, const Fetcher::Room& room) {
  try {
    return Spool(reads, room);
  } catch (const std::exception& error) {
    if (overwritten_ || !may_have_live_job(checkpoint.path())) return std::nullopt;
    throw Error(
        SK_ERROR_IO,
        "a job may prune or save over {}, and there is no room for a private copy of this "
        "rank's part ({}). Raise checkpoint.pool_mib, or set TMPDIR to a larger disk. If no job "
        "saves there any more, this ends an hour after the last save",
        checkpoint.path().string(), error.what());
  }
}

void Load::restore(TensorSource& checkpoint, const std::vector<ObjectInfo>& objects,
                   const Origin& origin) {
  std::deque<Object> destinations;
  std::vector<WantedBox> reads = match(checkpoint, objects, origin, destinations);
  ProgressBar bar(job_.config.shows_progress && rounds_.rank() == 0);
  const std::string name = checkpoint.path().filename();
  const Fetcher::OnWait on_wait = [&](std::uint64_t fetched, std::uint64_t of) {
    rounds_.check();
    bar.show("downloading " + name, {fetched, of});
  };
  const auto read_each = [&](const auto& read) {
    const std::string label = "loading " + name;
    WorkDone work;
    for (const WantedBox& one : reads) work.of += one.destination.bytes();
    for (std::size_t i = 0; i < reads.size(); ++i) {
      rounds_.check();
      bar.show(label, work);
      work.bytes += reads[i].destination.bytes();
      read(i);
    }
  };
  const bool may_go = hold_files(checkpoint, reads);
  std::optional<Spool> spool;
  read_on_all(rounds_, choice_, checkpoint.path(), [&] {
    checkpoint.check_present();
    const Fetcher::Room room{may_go || is_url(checkpoint.path()) ? job_.pool.room() : 0,
                             std::bind_front(&Pool::lend, &job_.pool)};
    reads = checkpoint.expect(std::move(reads), room, on_wait);
    if (may_go && needs_spool(checkpoint)) spool = make_spool(checkpoint, reads, room);
    if (!spool) return;
    read_each([&](std::size_t i) { checkpoint.read(*reads[i].tensor, (*spool)[i]); });
    checkpoint.check_unchanged();
  });

  overwritten_ = true;
  read_on_all(rounds_, choice_, checkpoint.path(), [&] {
    BatchedWriter writer;
    read_each([&](std::size_t i) {
      writer.fill(reads[i].destination, [&](const View& part) {
        spool ? copy_shared((*spool)[i], part) : checkpoint.read(*reads[i].tensor, part);
      });
    });
    writer.flush();
    if (!spool) checkpoint.check_unchanged();
  });

  const auto is_optimizer = [](const auto& object) { return object.kind == SK_KIND_OPTIMIZER; };
  const bool weights_only = std::count_if(objects.begin(), objects.end(), is_optimizer) <
                            std::count_if(tracked_.begin(), tracked_.end(), is_optimizer);
  for (const Object& object : destinations) {
    const std::uint32_t repairs = job_.dispatcher.choose(object).after_load(object, weights_only);
    if (receiver_.finish == nullptr) continue;
    throw_if_failed(receiver_.finish(receiver_.context, object.name.c_str(), repairs));
  }
}

void Load::warn_of_other_ranks(const Checkpoint& checkpoint,
                               const std::vector<ObjectInfo>& objects) {
  Names per_rank;
  for (const ObjectInfo& object : objects) {
    if (object.per_rank) per_rank.push_back(show_object(object.name));
  }
  const int saved_by = checkpoint.manifest().ranks;
  if (saved_by == rounds_.ranks() || per_rank.empty() || rounds_.rank() != 0) return;
  rounds_.trainer().log(
      SK_LOG_WARNING,
      fmt::format("{} was saved on {} ranks and is loaded on {}. Weights and optimizer state are "
                  "exact, but per-rank state ({}) is not. For an exact resume, keep the world size",
                  checkpoint.path().filename().string(), saved_by, rounds_.ranks(),
                  list_names(per_rank)));
}

}  // namespace shardkeep
