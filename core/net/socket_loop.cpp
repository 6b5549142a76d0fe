#include "net/socket_loop.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <optional>
#include <zmq_addon.hpp>

#include "base/thread.h"
#include "net/authenticator.h"
#include "net/fixed_port.h"
#include "net/packet.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int kLingerMilliseconds = 1000;
constexpr int kHandshakeMilliseconds = 60'000;
// Not ZeroMQ's own -1, with which a closed connection takes its unread messages with it.
constexpr int kNeverMilliseconds = 1 << 30;
constexpr int kBacklog = 4096;
constexpr std::int64_t kMaxEncryptedFrameBytes = kFrameBytes + 1024;

std::string identity(const std::string& token, int rank) {
  return fmt::format("{}/{}", token, rank);
}

zmq::socket_t make_socket(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  // A connection copies this when it is made. With the default, one whose peer went away with
  // messages unread would keep the context from ever ending.
  socket.set(zmq::sockopt::linger, 0);
  // The protocol bounds what is in flight, so the socket need never drop or block.
  socket.set(zmq::sockopt::sndhwm, 0);
  socket.set(zmq::sockopt::rcvhwm, 0);
  socket.set(zmq::sockopt::maxmsgsize, kMaxEncryptedFrameBytes);
  socket.set(zmq::sockopt::handshake_ivl, kHandshakeMilliseconds);
  return socket;
}

void linger(zmq::socket_t& socket, int milliseconds) {
  if (socket) zmq_setsockopt(socket.handle(), ZMQ_LINGER, &milliseconds, sizeof milliseconds);
}

}  // namespace

struct SocketLoop::Sockets {
  Sockets() {
    if (wakeup < 0)
      throw Error(SK_ERROR_INTERNAL, "out of file descriptors; raise the limit (ulimit -n)");
  }
  ~Sockets() { ::close(wakeup); }

  std::optional<int> find_rank(std::string_view sender) const {
    int rank = -1;
    std::from_chars(sender.data() + sender.find('/') + 1, sender.data() + sender.size(), rank);
    const bool is_one = rank >= 0 && rank < ranks && sender == identity(token, rank);
    return is_one ? std::optional(rank) : std::nullopt;
  }

  std::optional<FixedPort> port;  // outlives the context
  zmq::context_t context;
  zmq::socket_t to_rank_0;
  const int wakeup = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  zmq::socket_t listener;
  // These are for the listener.
  std::optional<Authenticator> authenticator;
  std::string token;
  int ranks = 0;
};

SocketLoop::SocketLoop() : sockets_(std::make_unique<Sockets>()) {}

std::unique_ptr<SocketLoop> SocketLoop::listen(const Address& address, int ranks) {
  std::unique_ptr<SocketLoop> loop(new SocketLoop);
  Sockets& own = *loop->sockets_;
  own.token = address.token;
  own.ranks = ranks;
  own.listener = make_socket(own.context, zmq::socket_type::router);
  own.authenticator.emplace(own.context, address.token);
  own.listener.set(zmq::sockopt::plain_server, true);
  own.listener.set(zmq::sockopt::zap_domain, "shardkeep");
  own.listener.set(zmq::sockopt::router_mandatory, true);
  own.listener.set(zmq::sockopt::backlog, kBacklog);
  own.listener.bind(address.endpoint);
  return loop;
}

std::unique_ptr<SocketLoop> SocketLoop::connect(const Address& address, int rank) {
  std::unique_ptr<SocketLoop> loop(new SocketLoop);
  loop->connect_to_rank_0(address, rank);
  return loop;
}

void SocketLoop::connect_to_rank_0(const Address& address, int rank) {
  zmq::socket_t& socket = sockets_->to_rank_0 =
      make_socket(sockets_->context, zmq::socket_type::dealer);
  socket.set(zmq::sockopt::routing_id, identity(address.token, rank));
  if (address.server_key.empty()) {
    // Once the listener is gone, any process could take the socket's name and be sent the token.
    socket.set(zmq::sockopt::reconnect_ivl, kNeverMilliseconds);
    socket.set(zmq::sockopt::plain_username, "rank");
    socket.set(zmq::sockopt::plain_password, address.token);
  } else {
    socket.set(zmq::sockopt::ipv6, address.endpoint.find('[') != std::string::npos);
    socket.set(zmq::sockopt::curve_serverkey, address.server_key);
    socket.set(zmq::sockopt::curve_publickey, address.keys.public_key);
    socket.set(zmq::sockopt::curve_secretkey, address.keys.secret_key);
  }
  socket.connect(address.endpoint);
}

// A listener keeps the options that its socket had at the bind, so the local one is not changed.
std::string SocketLoop::listen_to_hosts(const std::string& address, int port, const KeyPair& own,
                                        const Names& public_keys) {
  for (const std::string& key : public_keys) sockets_->authenticator.value().expect(key);
  const bool is_v6 = address.find(':') != std::string::npos;
  const std::string endpoint = fmt::format("tcp://{}:{}", is_v6 ? "[" + address + "]" : address,
                                           port == 0 ? "*" : std::to_string(port));
  try {
    sockets_->listener.set(zmq::sockopt::ipv6, is_v6);
    sockets_->listener.set(zmq::sockopt::curve_server, true);
    sockets_->listener.set(zmq::sockopt::curve_secretkey, own.secret_key);
    if (port != 0) {
      const int listener = sockets_->port.emplace(address, port).descriptor();
      sockets_->listener.set(zmq::sockopt::use_fd, ::fcntl(listener, F_DUPFD_CLOEXEC, 0));
    }
    sockets_->listener.bind(endpoint);
  } catch (const zmq::error_t& error) {
    throw Error(SK_ERROR_RANKS,
                "cannot listen on {}: {}; choose another control.port or control.interface",
                endpoint, error.what());
  }
  return sockets_->listener.get(zmq::sockopt::last_endpoint);
}

SocketLoop::~SocketLoop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  if (thread_.joinable()) thread_.join();
  linger(sockets_->listener, kLingerMilliseconds);
  linger(sockets_->to_rank_0, abandon_unsent_ ? 0 : kLingerMilliseconds);
}

void SocketLoop::abandon_unsent() { abandon_unsent_ = true; }

void SocketLoop::start(const char* thread_name, Handlers handlers) {
  thread_ = start_thread(thread_name, [this, handlers = std::move(handlers)] { run(handlers); });
}

void SocketLoop::post(Message message) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(message));
  if (posted_.size() == 1) wake();
}

bool SocketLoop::send(int rank, std::span<const Message> messages) {
  const bool is_up = rank == 0 && sockets_->to_rank_0;
  Frames frames;
  if (!is_up) frames.emplace_back(identity(sockets_->token, rank));
  encode_packet(messages, frames);
  try {
    zmq::socket_t& socket = is_up ? sockets_->to_rank_0 : sockets_->listener;
    return zmq::send_multipart(socket, frames, zmq::send_flags::dontwait).has_value();
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

void SocketLoop::run(const Handlers& handlers) {
  std::vector<zmq::pollitem_t> items{{nullptr, sockets_->wakeup, ZMQ_POLLIN, 0}};
  for (zmq::socket_t* socket : {&sockets_->listener, &sockets_->to_rank_0}) {
    if (*socket) items.push_back({socket->handle(), 0, ZMQ_POLLIN, 0});
  }
  std::optional<Authenticator>& authenticator = sockets_->authenticator;
  if (authenticator) items.push_back({authenticator->handle(), 0, ZMQ_POLLIN, 0});
  const auto interval = std::chrono::ceil<std::chrono::milliseconds>(Seconds(tick_seconds_));
  Clock::time_point last_tick = Clock::now();
  handlers.on_tick(0);
  while (send_posted()) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(last_tick + interval - Clock::now());
    // An error here is EINTR, after the process was stopped and continued.
    zmq_poll(items.data(), static_cast<int>(items.size()), std::max<long>(left.count(), 0));
    if (eventfd_t ignored = 0; items.front().revents != 0)
      ::eventfd_read(sockets_->wakeup, &ignored);
    if (authenticator && items.back().revents != 0) authenticator->answer_all();
    receive_all(handlers);
    const Clock::time_point now = Clock::now();
    if (now < last_tick + interval) continue;
    // A longer gap means that this process did not run, which says nothing about the others.
    handlers.on_tick(
        std::min(Seconds(now - last_tick).count(), tick_seconds_ + 3 * kHeartbeatSeconds));
    last_tick = now;
  }
}

void SocketLoop::receive_all(const Handlers& handlers) {
  // Data that never lets up must not hold back the heartbeats.
  const auto deadline = Clock::now() + Seconds(2 * kHeartbeatSeconds);
  for (bool has_more = true; has_more && Clock::now() < deadline;) {
    has_more = receive_packet(true, handlers);
    has_more = receive_packet(false, handlers) || has_more;
  }
  handlers.on_lull();
}

bool SocketLoop::receive_packet(bool from_listener, const Handlers& handlers) {
  zmq::socket_t& socket = from_listener ? sockets_->listener : sockets_->to_rank_0;
  Frames frames;
  if (!socket ||
      !zmq::recv_multipart(socket, std::back_inserter(frames), zmq::recv_flags::dontwait)) {
    return false;
  }
  const std::optional<int> rank =
      from_listener ? sockets_->find_rank(frames[0].to_string_view()) : 0;
  if (!rank) return true;
  try {
    for (const Message& message : decode_packet(std::span(frames).subspan(from_listener ? 1 : 0))) {
      handlers.on_message(*rank, message);
    }
  } catch (...) {
    handlers.on_fault(*rank, current_error());
  }
  return true;
}

bool SocketLoop::send_posted() {
  std::unique_lock lock(mutex_);
  const std::vector<Message> messages = std::exchange(posted_, {});
  const bool stopping = stopping_;
  lock.unlock();
  if (!messages.empty()) send(0, messages);
  return !stopping;
}

void SocketLoop::wake() const { ::eventfd_write(sockets_->wakeup, 1); }

}  // namespace shardkeep
