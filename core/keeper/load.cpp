#include "keeper/load.h"

#include <fnmatch.h>

#include <algorithm>
#include <deque>

#include "keeper/match.h"
#include "state/abi_state.h"
#include "state/batches.h"
#include "store/file_copy.h"

namespace shardkeep {

Load::Result Load::run(const std::optional<Path>& path, const std::optional<Names>& only) {
  talk_.wait_for_others([](const Request&) { return true; });
  Result result;
  const bool resumes = std::any_of(tracked_.begin(), tracked_.end(), [&](const Object& object) {
    return object.kind == SK_KIND_OPTIMIZER &&
           (!only || std::count(only->begin(), only->end(), object.name) > 0);
  });
  if (resumes && !path && job_.claims) job_.claim(job_.config.checkpoint_dir, talk_.trainer());
  choice_ = choose_checkpoint(job_, talk_, path);
  if (Checkpoint* const checkpoint = choice_.checkpoint.get()) {
    job_.verified.clear();
    const std::vector<ObjectInfo> objects = choose_objects(*checkpoint, only);
    restore(*checkpoint, objects);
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
  }
  talk_.conclude();
  return result;
}

Found Load::find(const Path& path, const std::string& needed) {
  talk_.wait_for_others([](const Request&) { return true; });
  job_.verified.clear();
  choice_ = choose_checkpoint(job_, talk_, path);
  const Checkpoint& checkpoint = *choice_.checkpoint;
  Found found{checkpoint.path(), checkpoint.path()};
  if (FileSystem* const remote = choice_.remote.get()) {
    found.mirror = std::make_unique<Scratch>(job_.files, std::filesystem::temp_directory_path());
    found.local = found.mirror->path() / found.original.filename();
    copy_file(*remote, found.original / kManifestName, job_.files, found.local / kManifestName);
    for (const Attachment& one : checkpoint.manifest().attached) {
      if (!one.is_regular() || ::fnmatch(needed.c_str(), one.path.c_str(), 0) != 0) continue;
      if (!remote->status(found.original / one.path)) continue;
      copy_file(*remote, found.original / one.path, job_.files, found.local / one.path);
    }
  }
  talk_.conclude();
  if (!choice_.remote) job_.verified = checkpoint.manifest().id;
  return found;
}

std::vector<ObjectInfo> Load::choose_objects(const Checkpoint& checkpoint,
                                             const std::optional<Names>& only) const {
  std::vector<ObjectInfo> chosen;
  for (const Object& object : tracked_) {
    if (only && std::count(only->begin(), only->end(), object.name) == 0) continue;
    const ObjectInfo* saved = checkpoint.manifest().find_object(object.name);
    if (saved != nullptr && saved->kind == object.kind) {
      chosen.push_back(*saved);
    } else if (saved != nullptr) {
      throw Error(SK_ERROR_MISMATCH, "'{}' is another kind of object in {}", object.name,
                  checkpoint.path().string());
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

void Load::restore(Checkpoint& checkpoint, const std::vector<ObjectInfo>& objects) {
  const Manifest& manifest = checkpoint.manifest();
  const Origin origin{manifest.step, manifest.ranks, talk_.rank() % manifest.ranks};
  std::deque<Object> destinations;
  std::vector<HeldPiece> pieces;
  // Models go first: where one does not match, its optimizer's complaint would say less.
  for (const bool models : {true, false}) {
    std::vector<ObjectInfo> offered = objects;
    std::erase_if(offered,
                  [&](const auto& info) { return (info.kind == SK_KIND_MODEL) != models; });
    State wanted = ask_for_destinations(receiver_, checkpoint.index(), offered, origin);
    talk_.wait_for_devices_with(wanted);
    for (Object& given : wanted) {
      const Object& object = destinations.emplace_back(std::move(given));
      check_layout(checkpoint, object, talk_.ranks());
      check_match(checkpoint, object);
      const std::vector<HeldPiece> planned = job_.dispatcher.choose(object).plan_load(object);
      pieces.insert(pieces.end(), planned.begin(), planned.end());
    }
  }
  talk_.decide();

  overwritten_ = true;
  BatchedWriter writer;
  for (const HeldPiece& piece : pieces) {
    talk_.check();
    const TensorInfo& stored = *checkpoint.find(piece.tensor->info.name);
    writer.fill(piece.view, [&](const View& part) { checkpoint.read(stored, part); });
  }
  writer.flush();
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
    if (object.per_rank) per_rank.push_back(fmt::format("'{}'", object.name));
  }
  const int saved_by = checkpoint.manifest().ranks;
  if (saved_by == talk_.ranks() || per_rank.empty() || talk_.rank() != 0) return;
  talk_.trainer().log(
      SK_LOG_WARNING,
      fmt::format("{} was saved on {} ranks and is loaded on {}. Weights and optimizer state are "
                  "exact, but what each rank had for itself ({}) cannot go on as it would have",
                  checkpoint.path().filename().string(), saved_by, talk_.ranks(),
                  list_names(per_rank)));
}

}  // namespace shardkeep
