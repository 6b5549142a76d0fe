#include "coordinator/coordinator_thread.h"

namespace shardkeep {

CoordinatorThread::CoordinatorThread(std::unique_ptr<SocketLoop> loop,
                                     const std::vector<int>& hosts, const std::vector<int>& relays,
                                     Patience patience)
    : routes_(relays,
              [socket = loop.get()](int rank, const Message& message) {
                return socket->send(rank, message);
              }),
      coordinator_(hosts, patience, std::bind_front(&Routes::send, &routes_), relays),
      loop_(std::move(loop)) {
  const auto on_message = [this](int rank, const Message& message) {
    for (const int sender : routes_.find_senders(rank, message)) coordinator_.take(sender, message);
    if (rank == 0 && message.is<Farewell>()) farewell_.set_value();
  };
  const auto on_fault = [this](int rank, const Error& error) {
    coordinator_.expel(rank, error.within("it sent a malformed message").what());
  };
  loop_->start("shardkeep-coord", {on_message, [this](double elapsed) { tick(elapsed); }, on_fault,
                                   [this] { coordinator_.settle(); }});
}

JobStatus CoordinatorThread::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void CoordinatorThread::tick(double elapsed_seconds) {
  coordinator_.tick(elapsed_seconds);
  JobStatus status = coordinator_.status();
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
}

void CoordinatorThread::wait_for_farewell() {
  farewell_.get_future().wait_for(std::chrono::duration<double>(kSilenceSeconds));
}

}  // namespace shardkeep
