#include "ops/job/job.h"

#include "system/available_memory.h"

namespace shardkeep {

void Job::claim(const Path& directory, const Trainer& trainer, bool is_for_save) {
  const Claims::Outcome outcome = claims->claim(directory);
  {
    // It lists every checkpoint, which a resume should not wait for.
    const std::lock_guard lock(mutex_);
    if (outcome.is_new) uncleared_.insert(directory);
    if (!(is_for_save || outcome.predecessor) || uncleared_.erase(directory) == 0) return;
  }
  try {
    store->clear_leftovers(catalog, directory, outcome.predecessor);
  } catch (const Error& error) {
    trainer.log(SK_LOG_WARNING, fmt::format("files of a dead job remain: {}. Once no job runs "
                                            "there, remove all that is named {}* in {}",
                                            error.what(), kScratchPrefix, directory.string()));
  }
}

Pool Job::make_pool() const {
  if (config.pool_mib > 0) return Pool(static_cast<std::size_t>(config.pool_mib) << 20);
  return Pool([this](std::size_t held) {
    return fair_pool_bytes(available_memory(), ranks_on_host, held);
  });
}

void Job::leave_room_for_kept(const State& state) {
  if (config.pool_mib == 0) return;
  std::size_t bytes = 0;
  for (const Object& object : state) bytes += object.kept_bytes;
  pool.leave_room(bytes);
}

void Job::pin_for(const State& state, const std::set<std::uint32_t>& spreads) {
  const std::set<Device*> devices = devices_of(state);
  if (devices.empty()) return;
  std::size_t of_tensors = 0;
  std::size_t of_spans = 0;
  for (const Object& object : state) {
    for (const Span& span : object.spans) of_spans += span.bytes;
    for (const Tensor& tensor : object.tensors) {
      if (!spreads.contains(tensor.spread)) continue;
      for (const View& view : tensor.views) of_tensors += view.bytes();
    }
  }
  pinned_pool.pin(**devices.begin(), std::max(of_tensors, of_spans));
}

}  // namespace shardkeep
