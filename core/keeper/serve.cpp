#include "keeper/serve.h"

#include "base/thread.h"
#include "ops/gather/gather.h"
#include "ops/rounds/rounds.h"
#include "ops/save/save.h"

namespace shardkeep {
namespace {

// These outlive a failure, so that neither the trainer nor the other ranks wait while a writer is
// stopped and files are removed. Their destructors do not use the rounds.
struct Work {
  Work(const std::shared_ptr<Job>& job, Rounds& rounds)
      : job(job), save(*job, rounds), gather(*job, rounds) {}

  const std::shared_ptr<Job> job;
  Save save;
  Gather gather;
};

}  // namespace

void serve(const std::shared_ptr<Job>& job, Agent& agent, const RequestPointer& request) noexcept {
  const Spec& spec = request->spec;
  Rounds rounds(agent, request);
  const DeviceWatch::Scope deadlines(agent.requests_watch(), [&] { rounds.check(); });
  std::optional<Error> outcome;
  std::shared_ptr<Work> work;
  try {
    rounds.arrive();
    if (spec.kind == RequestKind::kLoad) {
      rounds.release();
      return rounds.advance(&Request::hand_over);
    }
    if (spec.kind == RequestKind::kRollCall) {
      rounds.release();
      rounds.conclude(Nothing(), [&](const auto&) {
        if (spec.path.empty()) return;
        const Path directory = absolute_path(spec.path);
        job->claim(directory, agent.trainer());
        job->lineage.note_start(directory);
      });
    } else {
      work = std::make_shared<Work>(job, rounds);
      spec.kind == RequestKind::kSave ? work->save.run() : work->gather.run();
      work.reset();
    }
  } catch (...) {
    const Error cause = rounds.fail(current_error());
    outcome = agent.inspect([&](const Board&) { return request->is_committed_locally; })
                  ? Error(cause.code(),
                          "{} was not copied to {}, and stays in checkpoint.local_dir only until a "
                          "later one is there: {}",
                          spec.title(), job->config.checkpoint_dir.string(), cause.what())
                  : explain_failure(*job, spec, cause);
    rounds.abandon();
    if (work) dispose_of(std::move(work));
  }
  // Whoever waits gets the error itself. A save may have nobody waiting.
  const bool awaited = agent.inspect([&](const Board& board) {
    if (request->qualified_outcome) outcome = request->qualified_outcome;
    return board.activity.own == request ||
           (request->is_called() && spec.kind != RequestKind::kSave);
  });
  if (outcome && !awaited) agent.trainer().log(SK_LOG_ERROR, outcome->what());
  rounds.finish(outcome);
}

Error explain_failure(const Job& job, const Spec& spec, const Error& cause) {
  std::string_view text = cause.what();
  if (text.ends_with('.')) text.remove_suffix(1);
  if (spec.kind == RequestKind::kLoad) {
    return {cause.code(), "nothing was loaded: {}.", text};
  }
  if (spec.kind != RequestKind::kSave) {
    return {cause.code(), "{} failed: {}.", spec.title(), text};
  }
  const std::optional<FileSet> latest = job.latest();
  return {cause.code(), "{} was not saved: {}.{}", spec.title(), text,
          latest ? fmt::format(" {} is the newest whole checkpoint.",
                               latest->directory.filename().string())
                 : ""};
}

}  // namespace shardkeep
