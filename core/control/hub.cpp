#include "control/hub.h"

namespace shardkeep {

Hub::Hub(const Address& address, int ranks, double timeout_seconds)
    : Hub(SocketLoop::listen(address, ranks), ranks, timeout_seconds) {}

Hub::Hub(std::unique_ptr<SocketLoop> loop, int ranks, double timeout_seconds)
    : coordinator_(ranks, timeout_seconds,
                   [socket = loop.get()](int rank, const Message& message) {
                     return socket->send(rank, message);
                   }),
      loop_(std::move(loop)) {
  const auto on_message = [this](int rank, const Message& message) {
    coordinator_.receive(rank, message);
    if (rank == 0 && message.type == MessageType::kLeave) farewell_.set_value();
  };
  loop_->start("shardkeep-hub",
               {on_message, [this](double elapsed) { coordinator_.tick(elapsed); }});
}

void Hub::wait_for_farewell() {
  farewell_.get_future().wait_for(std::chrono::duration<double>(kSilenceSeconds));
}

}  // namespace shardkeep
