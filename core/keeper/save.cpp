#include "keeper/save.h"

#include <algorithm>

#include "keeper/plans.h"
#include "store/commit.h"
#include "store/retention.h"

namespace shardkeep {
namespace {

Json encode(const FileSet& set) { return Json::array({set.directory.string(), set.id}); }

FileSet decode(const Json& json) { return {json.at(0).get<std::string>(), json.at(1)}; }

void add_outgoing(const PlannedObject& planned, std::vector<OutgoingPiece>& outgoing) {
  for (const HeldPiece& piece : planned.pieces) {
    const Tensor& tensor = *piece.tensor;
    outgoing.push_back({tensor.info.name, tensor.info.dtype, piece.view, tensor.frozen});
  }
  // No plan has a piece of an empty tensor, but other readers learn of it only from a file.
  for (const Tensor& tensor : planned.object->tensors) {
    if (tensor.info.bytes() > 0 || tensor.replica != 0) continue;
    outgoing.push_back({tensor.info.name, tensor.info.dtype, whole_view(tensor), tensor.frozen});
  }
}

void check_visible(FileSystem& files, const Path& directory) {
  if (files.status(directory)) return;
  throw Error(SK_ERROR_IO, "cannot see {}, which rank 0 made; all ranks must share it",
              directory.string());
}

}  // namespace

void Save::run() {
  // One save at a time bounds the memory, orders the commits, and gives this one the last to link
  // from.
  talk_.wait_for_others([&](const Request& other) {
    return other.spec.kind == RequestKind::kSave && other.id < talk_.id();
  });
  if (talk_.spec().drafts) draft();
  FileSet target;
  Json changes;
  {
    const Description state = talk_.own_state(talk_.mark().objects);
    const Json setup =
        talk_.decide(summarize(state.objects), [&](const auto& all) { return stage(all); });
    for (const std::string warning : setup.at("warnings")) {
      if (talk_.call() == nullptr) break;
      talk_.trainer().log(SK_LOG_WARNING,
                          fmt::format("{}: {}", target_.filename().string(), warning));
    }
    target = decode(setup.at("staging"));
    check_visible(job_.files, target.directory);
    std::optional<FileSet> earlier;
    if (setup.contains("earlier")) earlier = decode(setup.at("earlier"));

    std::vector<DataFile> files = plan(state.objects, setup.at("roles"));
    talk_.set(&Request::writing);
    Pool& pool = devices_of(state.objects).empty() ? job_.pool : job_.pinned_pool;
    writer_.emplace(job_.files, pool, std::move(files), talk_.rank(), target, earlier);
    writer_->copy([&] { talk_.check(); });
    changes = talk_.report_changes(state.objects);
  }
  talk_.release();
  agree_on_plans(changes);
  talk_.set(&Request::copied);

  talk_.conclude(writer_->finish([&] { talk_.check(); }),
                 [&](const auto& all) { return commit_checkpoint(all); });
  job_.set_latest({target_, target.id});
}

void Save::draft() {
  const Json paths = talk_.decide({}, [&](const auto&) {
    const Staging& staging = staging_.emplace(job_.files, choose_target());
    create_directories(job_.files, staging.draft());
    return Json::array({staging.target().string(), staging.draft().string()});
  });
  target_ = paths.at(0).get<std::string>();
  const std::string draft = paths.at(1);
  check_visible(job_.files, draft);
  talk_.await_attachments(target_, draft);
}

Path Save::choose_target() {
  const Spec& spec = talk_.spec();
  auto& [last_id, target] = job_.last_drafted;
  is_repeat_ = spec.repeats != 0 && spec.repeats == last_id;
  if (!spec.is_numbered()) {
    target = spec.path;
  } else if (!is_repeat_) {
    const std::int64_t number =
        std::max(spec.least_number, next_checkpoint_number(job_.files, spec.path));
    target = Path(spec.path) / fmt::format("checkpoint_{}", number);
  }
  last_id = talk_.id();
  return target;
}

Json Save::summarize(const State& state) const {
  const Call* call = talk_.call();
  const auto& steps = talk_.spec().position.steps;
  std::vector<Summary> summaries;
  for (const Object& object : state) {
    Summary& summary = summaries.emplace_back();
    summary.info = {object.name,
                    object.kind,
                    object.distributed_type,
                    job_.dispatcher.choose(object).name(),
                    steps.contains(object.name) ? steps.at(object.name) : 0,
                    object.has(SK_OBJECT_PER_RANK),
                    object.has(SK_OBJECT_BOUND_TO_LAYOUT),
                    object.has(SK_OBJECT_WITHOUT_FROZEN)};
    summary.left_out = object.has(SK_OBJECT_LEFT_OUT);
    if (talk_.ranks() > 1) summary.local_digest = digest(object.only({SK_SPREAD_LOCAL}));
    if (call == nullptr) continue;
    summary.moved = call->moved.contains(object.name);
    if (summary.moved) summary.local_digest_at_mark = call->moved.at(object.name);
    if (talk_.callers().size() > 1) {
      summary.replicated_digest = digest(object.only({SK_SPREAD_REPLICATED}));
    }
  }
  return summaries;
}

Json Save::stage(const std::vector<Json>& summaries) {
  std::vector<std::vector<Summary>> decoded;
  decoded.reserve(summaries.size());
  for (const Json& rank : summaries) decoded.push_back(rank);
  const Roles roles = assign_roles(decoded, talk_.callers());
  manifest_.step = talk_.spec().step;
  manifest_.ranks = talk_.ranks();
  for (const Role& role : roles.objects) manifest_.objects.push_back(role.info);

  const Staging& staging = staging_ ? *staging_ : staging_.emplace(job_.files, target_);
  Json setup = {{"roles", roles.objects},
                {"warnings", roles.warnings},
                {"staging", encode({staging.path(), staging.id()})}};
  if (const std::optional<FileSet> latest = job_.latest()) setup["earlier"] = encode(*latest);
  return setup;
}

std::vector<DataFile> Save::plan(const State& state, const std::vector<Role>& roles) {
  State own;
  std::vector<OutgoingPiece> outgoing;
  for (const Object& object : state) {
    const auto role = std::find_if(roles.begin(), roles.end(),
                                   [&](const Role& one) { return one.info.name == object.name; });
    if (role == roles.end()) continue;
    Share share = take_share(object, *role, talk_.rank());
    own.push_back(std::move(share.own));
    shares_.push_back(std::move(share.shared));
    const Strategy& strategy = job_.dispatcher.choose(object);
    plan_.push_back({&shares_.back(), strategy.name(), strategy.plan_save(shares_.back())});
    add_outgoing(plan_.back(), outgoing);
  }
  plan_digest_ = digest(plan_);
  auto& [known_digest, headers] = job_.last_headers;
  if (std::exchange(known_digest, plan_digest_) != plan_digest_) headers.clear();
  std::vector<DataFile> files = lay_out_shared(outgoing, headers);
  for (std::size_t i = headers.size(); i < files.size(); ++i) headers.push_back(files[i].header);
  for (DataFile& file : lay_out_own(own, talk_.rank())) files.push_back(std::move(file));
  return files;
}

// Whole plans are sent only if some rank's is not that of the last save.
void Save::agree_on_plans(const Json& changes) {
  PlanCache& cache = job_.plans;
  std::vector<Json> all_changes;
  const auto judge = [&](const std::vector<Json>& reports) {
    std::vector<Json> cached;
    for (const Json& report : reports) {
      all_changes.push_back(report.at(0));
      cached.push_back(report.at(1));
    }
    if (!cache.update(cached)) return Json(false);
    check_changes(all_changes);
    return Json(true);
  };
  if (!talk_.decide(Json::array({changes, cache.report(plan_, plan_digest_)}), judge).get<bool>()) {
    talk_.decide(report_plan(plan_), [&](const auto& all) {
      // First, since ranks that disagree on a shape say more than that they have changed it.
      cache.replace(merge_plans(all));
      check_changes(all_changes);
      return Json();
    });
  }
  cache.agree(talk_.id(), plan_, plan_digest_);
}

Json Save::commit_checkpoint(const std::vector<Json>& written) {
  for (const Json& rank : written) {
    for (const Json& file : rank) manifest_.files.push_back(file);
  }
  const Spec& spec = talk_.spec();
  manifest_.index = job_.plans.index();
  commit(job_.files, job_.catalog, staging_.value(), manifest_, is_repeat_);
  try {
    if (staging_->is_merged()) remove_superseded_files(job_.files, target_, manifest_);
    staging_.reset();
    if (const std::int64_t keep = spec.keep > 0 ? spec.keep : job_.config.keep.value_or(0)) {
      prune(job_.files, job_.catalog, target_,
            {.newest = keep, .spared = spec.spared, .takes_foreign_files = spec.keep > 0});
    }
  } catch (const Error& error) {
    talk_.trainer().log(SK_LOG_WARNING, fmt::format("{} was saved, but older files remain: {}",
                                                    target_.filename().string(), error.what()));
  }
  talk_.trainer().log(SK_LOG_INFO, fmt::format("saved {} (step {}, {} bytes)", target_.string(),
                                               manifest_.step, manifest_.bytes()));
  return {};
}

}  // namespace shardkeep
