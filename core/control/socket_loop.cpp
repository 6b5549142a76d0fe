#include "control/socket_loop.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <zmq_addon.hpp>

#include "base/error.h"
#include "base/text.h"
#include "base/thread.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int kLingerMilliseconds = 1000;
constexpr int kBacklog = 4096;
constexpr std::size_t kTokenDigits = 32;

std::string identity(const Address& address, int rank) {
  return fmt::format("{}/{}", address.token, rank);
}

// Lends the payload to ZeroMQ, which lets go of it on a thread of its own.
zmq::message_t lend(const std::shared_ptr<const std::string>& payload) {
  if (!payload || payload->empty()) return {};
  using Owner = std::shared_ptr<const std::string>;
  return {const_cast<char*>(payload->data()), payload->size(),
          [](void*, void* owner) { delete static_cast<Owner*>(owner); }, new Owner(payload)};
}

}  // namespace

Address Address::make_local() {
  return {"ipc://@shardkeep-" + random_token(kTokenDigits), random_token(kTokenDigits)};
}

struct SocketLoop::Socket {
  explicit Socket(zmq::socket_type type) : zmq(context, type) {
    if (wakeup < 0) throw Error(SK_ERROR_INTERNAL, "out of file descriptors");
    // A connection copies this when it is made. With the default, one whose peer went away with
    // messages unread would keep the context from ever ending.
    zmq.set(zmq::sockopt::linger, 0);
    // The protocol bounds what is in flight, so the socket need never drop or block.
    zmq.set(zmq::sockopt::sndhwm, 0);
    zmq.set(zmq::sockopt::rcvhwm, 0);
  }
  ~Socket() { ::close(wakeup); }

  zmq::context_t context;
  zmq::socket_t zmq;
  const int wakeup = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  // Of the ranks, on the coordinator's socket.
  std::vector<std::string> identities;
  std::map<std::string, int, std::less<>> ranks;
};

SocketLoop::SocketLoop(std::unique_ptr<Socket> socket) : socket_(std::move(socket)) {}

std::unique_ptr<SocketLoop> SocketLoop::listen(const Address& address, int ranks) {
  auto socket = std::make_unique<Socket>(zmq::socket_type::router);
  for (int rank = 0; rank < ranks; ++rank) {
    socket->identities.push_back(identity(address, rank));
    socket->ranks[socket->identities.back()] = rank;
  }
  socket->zmq.set(zmq::sockopt::router_mandatory, true);
  socket->zmq.set(zmq::sockopt::backlog, kBacklog);
  socket->zmq.bind(address.endpoint);
  return std::unique_ptr<SocketLoop>(new SocketLoop(std::move(socket)));
}

std::unique_ptr<SocketLoop> SocketLoop::connect(const Address& address, int rank) {
  auto socket = std::make_unique<Socket>(zmq::socket_type::dealer);
  socket->zmq.set(zmq::sockopt::routing_id, identity(address, rank));
  socket->zmq.connect(address.endpoint);
  return std::unique_ptr<SocketLoop>(new SocketLoop(std::move(socket)));
}

SocketLoop::~SocketLoop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  if (thread_.joinable()) thread_.join();
  const int linger = abandon_unsent_ ? 0 : kLingerMilliseconds;
  zmq_setsockopt(socket_->zmq.handle(), ZMQ_LINGER, &linger, sizeof linger);
}

void SocketLoop::abandon_unsent() { abandon_unsent_ = true; }

void SocketLoop::start(const char* thread_name, Handlers handlers) {
  thread_ = start_thread(thread_name, [this, handlers = std::move(handlers)] { run(handlers); });
}

void SocketLoop::post(Message message) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(message));
  wake();
}

bool SocketLoop::send(int rank, const Message& message) {
  std::vector<zmq::message_t> frames;
  if (!socket_->identities.empty()) frames.emplace_back(socket_->identities.at(rank));
  frames.emplace_back(pack(Json::array({message.type, message.request, message.fields})));
  frames.push_back(lend(message.payload));
  try {
    return zmq::send_multipart(socket_->zmq, frames, zmq::send_flags::dontwait).has_value();
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

void SocketLoop::run(const Handlers& handlers) {
  std::array<zmq::pollitem_t, 2> items{
      {{socket_->zmq.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, socket_->wakeup, ZMQ_POLLIN, 0}}};
  const auto interval = std::chrono::ceil<std::chrono::milliseconds>(Seconds(kHeartbeatSeconds));
  Clock::time_point last_tick = Clock::now();
  handlers.on_tick(0);
  while (send_posted()) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(last_tick + interval - Clock::now());
    // An error here is EINTR, after the process was stopped and continued.
    zmq_poll(items.data(), items.size(), std::max<long>(left.count(), 0));
    receive_all(handlers);
    const Clock::time_point now = Clock::now();
    if (now < last_tick + interval) continue;
    // A longer gap means that this process did not run, which says nothing about the others.
    handlers.on_tick(std::min(Seconds(now - last_tick).count(), 4 * kHeartbeatSeconds));
    last_tick = now;
  }
}

void SocketLoop::receive_all(const Handlers& handlers) {
  const bool listening = !socket_->identities.empty();
  while (true) {
    std::vector<zmq::message_t> frames;
    if (!zmq::recv_multipart(socket_->zmq, std::back_inserter(frames), zmq::recv_flags::dontwait)) {
      return;
    }
    int rank = 0;
    if (listening) {
      const auto known = socket_->ranks.find(frames[0].to_string_view());
      if (known == socket_->ranks.end()) continue;
      rank = known->second;
      frames.erase(frames.begin());
    }
    Json head = unpack(frames.at(0).to_string_view());
    handlers.on_message(rank, {head.at(0), head.at(1), std::move(head.at(2)),
                               make_payload(frames.at(1).to_string())});
  }
}

bool SocketLoop::send_posted() {
  std::unique_lock lock(mutex_);
  eventfd_t ignored = 0;
  ::eventfd_read(socket_->wakeup, &ignored);
  const std::deque<Message> messages = std::exchange(posted_, {});
  const bool stopping = stopping_;
  lock.unlock();
  for (const Message& message : messages) send(0, message);
  return !stopping;
}

void SocketLoop::wake() const { ::eventfd_write(socket_->wakeup, 1); }

}  // namespace shardkeep
