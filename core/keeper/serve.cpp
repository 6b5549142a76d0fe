#include "keeper/serve.h"

#include "keeper/conversation.h"
#include "keeper/gather.h"
#include "keeper/save.h"

namespace shardkeep {

void serve(Job& job, Agent& agent, const RequestPointer& request) noexcept {
  const Spec& spec = request->spec;
  Conversation talk(agent, request);
  std::optional<Error> outcome;
  {
    // These outlive the failure, so that neither the trainer nor the other ranks wait while a
    // writer is stopped and files are removed.
    Save save(job, talk);
    Gather gather(job, talk);
    try {
      talk.arrive();
      if (spec.kind == RequestKind::kLoad) {
        talk.release();
        return talk.set(&Request::handed_over);
      }
      if (spec.kind == RequestKind::kRollCall) {
        talk.release();
        talk.conclude({}, [](const auto&) { return Json(); });
      } else {
        spec.kind == RequestKind::kSave ? save.run() : gather.run();
      }
    } catch (...) {
      outcome = explain_failure(job, spec, talk.fail(current_error()));
      talk.release();
    }
  }
  // Whoever waits gets the error itself. A save may have nobody waiting.
  const bool awaited = agent.inspect([&](const Board& board) {
    return board.presence.own == request || (request->called && spec.kind != RequestKind::kSave);
  });
  if (outcome && !awaited) agent.trainer().log(SK_LOG_ERROR, outcome->what());
  talk.finish(outcome);
}

Error explain_failure(const Job& job, const Spec& spec, const Error& cause) {
  if (spec.kind == RequestKind::kLoad) {
    return {cause.code(), "nothing was loaded: {}.", cause.what()};
  }
  if (spec.kind != RequestKind::kSave) {
    return {cause.code(), "{} failed: {}.", spec.title(), cause.what()};
  }
  const std::optional<FileSet> latest = job.latest();
  return {cause.code(), "{} was not saved: {}.{}", spec.title(), cause.what(),
          latest ? fmt::format(" {} is the newest whole checkpoint.",
                               latest->directory.filename().string())
                 : ""};
}

}  // namespace shardkeep
