#include "coordinator/relay_thread.h"

namespace shardkeep {

RelayThread::RelayThread(std::unique_ptr<SocketLoop> loop, const RankSet& ranks)
    : relay_(
          ranks, [socket = loop.get()](auto messages) { socket->send(0, messages); },
          [socket = loop.get()](int rank, const Message& one) { return socket->send(rank, one); }),
      loop_(std::move(loop)) {
  const auto on_message = [this](int rank, const Message& message) {
    rank == 0 ? relay_.receive_from_coordinator(message) : relay_.receive_from_rank(rank, message);
  };
  const auto on_fault = [this, own = ranks.list().front()](int rank, const Error& error) {
    const std::string why = fmt::format("rank {} sent a malformed message", rank);
    relay_.expel(rank == 0 ? own : rank, error.within(why).what());
  };
  const auto on_lull = [this, socket = loop_.get()] {
    if (!relay_.is_over() || std::exchange(has_noted_, true)) return;
    if (!relay_.has_last_words()) socket->abandon_unsent();
    farewell_.set_value();
  };
  loop_->start("shardkeep-relay",
               {on_message, [this](double elapsed) { relay_.tick(elapsed); }, on_fault, on_lull});
}

void RelayThread::wait_for_farewell() {
  farewell_.get_future().wait_for(std::chrono::duration<double>(kSilenceSeconds));
}

}  // namespace shardkeep
