#include "net/socket_loop.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <zmq_addon.hpp>

#include "base/thread.h"
#include "net/authenticator.h"
#include "net/fixed_port.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int kLingerMilliseconds = 1000;
constexpr int kHandshakeMilliseconds = 60'000;
// Not ZeroMQ's own -1, with which a closed connection takes its unread messages with it.
constexpr int kNeverMilliseconds = 1 << 30;
constexpr int kBacklog = 4096;
// ZeroMQ takes in a whole frame before it knows who sent it, so frames are small, and a message
// is several: those of its head, an empty one, and those of its payload.
constexpr std::size_t kFrameBytes = 256 << 10;
constexpr std::int64_t kMaxEncryptedFrameBytes = kFrameBytes + 1024;

std::string identity(const Address& address, int rank) {
  return fmt::format("{}/{}", address.token, rank);
}

using Frames = std::vector<zmq::message_t>;

// Lends the bytes to ZeroMQ, which lets go of them on a thread of its own.
void lend(const std::shared_ptr<const std::string>& bytes, Frames& frames) {
  using Owner = std::shared_ptr<const std::string>;
  for (std::size_t at = 0; bytes && at < bytes->size(); at += kFrameBytes) {
    frames.emplace_back(
        const_cast<char*>(bytes->data() + at), std::min(kFrameBytes, bytes->size() - at),
        [](void*, void* owner) { delete static_cast<Owner*>(owner); }, new Owner(bytes));
  }
}

std::string join_frames(Frames::const_iterator begin, Frames::const_iterator end) {
  std::size_t size = 0;
  for (auto frame = begin; frame != end; ++frame) size += frame->size();
  std::string bytes;
  bytes.reserve(size);
  for (auto frame = begin; frame != end; ++frame) bytes += frame->to_string_view();
  return bytes;
}

Message decode_frames(const Frames& frames) {
  const auto gap =
      std::find_if(frames.begin(), frames.end(), [](const auto& frame) { return frame.empty(); });
  Message message = decode_head(join_frames(frames.begin(), gap));
  message.payload = make_payload(join_frames(gap, frames.end()));
  return message;
}

}  // namespace

struct SocketLoop::Socket {
  explicit Socket(zmq::socket_type type) : zmq(context, type) {
    if (wakeup < 0)
      throw Error(SK_ERROR_INTERNAL, "out of file descriptors; raise the limit (ulimit -n)");
    // A connection copies this when it is made. With the default, one whose peer went away with
    // messages unread would keep the context from ever ending.
    zmq.set(zmq::sockopt::linger, 0);
    // The protocol bounds what is in flight, so the socket need never drop or block.
    zmq.set(zmq::sockopt::sndhwm, 0);
    zmq.set(zmq::sockopt::rcvhwm, 0);
    zmq.set(zmq::sockopt::maxmsgsize, kMaxEncryptedFrameBytes);
    zmq.set(zmq::sockopt::handshake_ivl, kHandshakeMilliseconds);
  }
  ~Socket() { ::close(wakeup); }

  std::optional<FixedPort> port;  // outlives the context
  zmq::context_t context;
  zmq::socket_t zmq;
  const int wakeup = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  // These are for the coordinator's socket.
  std::optional<Authenticator> authenticator;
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
  socket->authenticator.emplace(socket->context, address.token);
  socket->zmq.set(zmq::sockopt::plain_server, true);
  socket->zmq.set(zmq::sockopt::zap_domain, "shardkeep");
  socket->zmq.set(zmq::sockopt::router_mandatory, true);
  socket->zmq.set(zmq::sockopt::backlog, kBacklog);
  socket->zmq.bind(address.endpoint);
  return std::unique_ptr<SocketLoop>(new SocketLoop(std::move(socket)));
}

std::unique_ptr<SocketLoop> SocketLoop::connect(const Address& address, int rank) {
  auto socket = std::make_unique<Socket>(zmq::socket_type::dealer);
  socket->zmq.set(zmq::sockopt::routing_id, identity(address, rank));
  if (address.server_key.empty()) {
    // Once rank 0 is gone, any process could take the socket's name and be sent the token.
    socket->zmq.set(zmq::sockopt::reconnect_ivl, kNeverMilliseconds);
    socket->zmq.set(zmq::sockopt::plain_username, "rank");
    socket->zmq.set(zmq::sockopt::plain_password, address.token);
  } else {
    socket->zmq.set(zmq::sockopt::ipv6, address.endpoint.find('[') != std::string::npos);
    socket->zmq.set(zmq::sockopt::curve_serverkey, address.server_key);
    socket->zmq.set(zmq::sockopt::curve_publickey, address.keys.public_key);
    socket->zmq.set(zmq::sockopt::curve_secretkey, address.keys.secret_key);
  }
  socket->zmq.connect(address.endpoint);
  return std::unique_ptr<SocketLoop>(new SocketLoop(std::move(socket)));
}

// A listener keeps the options that its socket had at the bind, so the local one is not changed.
std::string SocketLoop::listen_to_hosts(const std::string& address, int port, const KeyPair& own,
                                        const Names& public_keys) {
  for (const std::string& key : public_keys) socket_->authenticator.value().expect(key);
  const bool is_v6 = address.find(':') != std::string::npos;
  const std::string endpoint = fmt::format("tcp://{}:{}", is_v6 ? "[" + address + "]" : address,
                                           port == 0 ? "*" : std::to_string(port));
  try {
    socket_->zmq.set(zmq::sockopt::ipv6, is_v6);
    socket_->zmq.set(zmq::sockopt::curve_server, true);
    socket_->zmq.set(zmq::sockopt::curve_secretkey, own.secret_key);
    if (port != 0) {
      const int listener = socket_->port.emplace(address, port).descriptor();
      socket_->zmq.set(zmq::sockopt::use_fd, ::fcntl(listener, F_DUPFD_CLOEXEC, 0));
    }
    socket_->zmq.bind(endpoint);
  } catch (const zmq::error_t& error) {
    throw Error(SK_ERROR_RANKS,
                "cannot listen on {}: {}; choose another control.port or control.interface",
                endpoint, error.what());
  }
  return socket_->zmq.get(zmq::sockopt::last_endpoint);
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
  Frames frames;
  if (socket_->authenticator) frames.emplace_back(socket_->identities.at(rank));
  const std::string head = encode_head(message);
  for (std::size_t at = 0; at < head.size(); at += kFrameBytes) {
    frames.emplace_back(std::string_view(head).substr(at, kFrameBytes));
  }
  frames.emplace_back();
  lend(message.payload, frames);
  try {
    return zmq::send_multipart(socket_->zmq, frames, zmq::send_flags::dontwait).has_value();
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

void SocketLoop::run(const Handlers& handlers) {
  std::vector<zmq::pollitem_t> items{{socket_->zmq.handle(), 0, ZMQ_POLLIN, 0},
                                     {nullptr, socket_->wakeup, ZMQ_POLLIN, 0}};
  std::optional<Authenticator>& authenticator = socket_->authenticator;
  if (authenticator) items.push_back({authenticator->handle(), 0, ZMQ_POLLIN, 0});
  const auto interval = std::chrono::ceil<std::chrono::milliseconds>(Seconds(kHeartbeatSeconds));
  Clock::time_point last_tick = Clock::now();
  handlers.on_tick(0);
  while (send_posted()) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(last_tick + interval - Clock::now());
    // An error here is EINTR, after the process was stopped and continued.
    zmq_poll(items.data(), static_cast<int>(items.size()), std::max<long>(left.count(), 0));
    if (authenticator && items.back().revents != 0) authenticator->answer_all();
    receive_all(handlers);
    const Clock::time_point now = Clock::now();
    if (now < last_tick + interval) continue;
    // A longer gap means that this process did not run, which says nothing about the others.
    handlers.on_tick(std::min(Seconds(now - last_tick).count(), 4 * kHeartbeatSeconds));
    last_tick = now;
  }
}

void SocketLoop::receive_all(const Handlers& handlers) {
  // Data that never lets up must not hold back the heartbeats.
  const auto deadline = Clock::now() + Seconds(2 * kHeartbeatSeconds);
  while (Clock::now() < deadline) {
    Frames frames;
    if (!zmq::recv_multipart(socket_->zmq, std::back_inserter(frames), zmq::recv_flags::dontwait)) {
      return;
    }
    int rank = 0;
    if (socket_->authenticator) {
      const auto known = socket_->ranks.find(frames[0].to_string_view());
      if (known == socket_->ranks.end()) continue;
      rank = known->second;
      frames.erase(frames.begin());
    }
    try {
      handlers.on_message(rank, decode_frames(frames));
    } catch (...) {
      handlers.on_fault(rank, current_error());
    }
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
