#include "agent/take_call.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep {
namespace {

std::map<std::string, std::uint64_t> find_moved(const State& old_state, const State& new_state) {
  std::map<std::string, std::uint64_t> moved;
  for (std::size_t i = 0; i < old_state.size(); ++i) {
    const Object& old_object = old_state[i];
    if (digest(old_object) == digest(new_state[i])) continue;
    moved[old_object.name] = digest(old_object, SK_SPREAD_LOCAL);
  }
  return moved;
}

// If this rank has done more since its explicit mark, a peer at that mark has not yet.
bool is_still_at(const Mark& mark, const Call& call, const Spec& spec) {
  // A peer at the mark may be on its way to this same call.
  if (spec.depends_on_callers()) return false;
  // A peer that is read early cannot join a gather later, and by then this rank may have stepped.
  if (spec.kind == RequestKind::kGather && goes_beyond(call.counts, mark.counts)) return false;
  return call.moved.empty() && agree(call.samples, mark.samples.get());
}

}  // namespace

std::uint32_t further_parts(const Trainer& trainer, const Spec& spec) {
  if (std::ranges::count(spec.patterns, "@outline*") > 0) return SK_PART_OUTLINE;
  return spec.drafts && trainer.describes_fingerprints() ? SK_PART_FINGERPRINTS : 0;
}

std::shared_ptr<Call> take_call(Agent& agent, const Mark& mark, const Names& objects, Spec& spec,
                                bool as_of_mark) {
  const Trainer& trainer = agent.trainer();
  auto call = std::make_shared<Call>();
  call->counts = counts_since(mark.baseline, agent.collectives().count());
  call->counts.merge(agent.count_transfers());
  spec.opener = trainer.rank();
  spec.counts = call->counts;
  spec.mark_index = mark.index;
  if (spec.kind == RequestKind::kLoad) return call;

  const Token now = as_of_mark ? mark.kept : trainer.keep();
  call->state = trainer.describe(kEveryPart | further_parts(trainer, spec), now, objects);
  const Description moving_then = trainer.describe(SK_PART_MOVING, mark.kept, objects);
  const Description moving_now = trainer.describe(SK_PART_MOVING, now, objects);
  agent.timeline().add_devices_of(call->state.objects);
  agent.wait_for_devices();
  call->samples = take_samples(call->state.objects);
  call->moved = find_moved(moving_then.objects, moving_now.objects);
  for (const Object& object : call->state.objects) {
    if (object.has(SK_OBJECT_SHARDED)) spec.sharded_objects.push_back(object.name);
    if (!object.has(SK_OBJECT_ACCUMULATING) || spec.kind != RequestKind::kSave || as_of_mark)
      continue;
    throw Error(SK_ERROR_CALL,
                "'{}' is in the middle of gradient accumulation: it has gradients that no step has "
                "used, and a resume would lose them. Save after its step, clear the gradients, or "
                "track the optimizer that has replaced it",
                object.name);
  }
  spec.replicated = call->replicated = sample_replicated(call->state.objects);
  spec.lacks_gate =
      spec.kind != RequestKind::kRollCall && agent.collectives().are_unheld_on_a_gpu();
  // Without counts of collectives, the mark is all that there is to go by.
  spec.at_explicit_mark = mark.is_explicit && !spec.lacks_gate &&
                          (!agent.collectives().are_counted() || is_still_at(mark, *call, spec));
  return call;
}

}  // namespace shardkeep
