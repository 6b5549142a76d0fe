// A thread that owns ZeroMQ sockets: one that listens, one that leads towards rank 0, or for a
// relay both.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "net/credentials.h"
#include "protocol/message.h"

namespace shardkeep {

// The most that one takes, beside one for each connection that it accepts.
inline constexpr int kSocketDescriptors = 12;

class SocketLoop {
 public:
  // All run on the loop's thread, and must not wait for the trainer: it may hold Python's lock
  // for long, and the heartbeats would stop. The socket towards rank 0 counts as that rank.
  struct Handlers {
    std::function<void(int rank, const Message&)> on_message;
    std::function<void(double elapsed_seconds)> on_tick;
    // For a message that is malformed, or on which `on_message` threw.
    std::function<void(int rank, const Error&)> on_fault;
    // After all messages that had come.
    std::function<void()> on_lull = [] {};
  };

  static std::unique_ptr<SocketLoop> listen(const Address& address, int ranks);
  static std::unique_ptr<SocketLoop> connect(const Address& address, int rank);

  // Stops the thread after it has sent what was posted, waiting briefly for that to leave.
  ~SocketLoop();

  // Before `start`: also listens on an IP address, for the holders of these public keys. Port 0
  // stands for any. Returns the endpoint.
  std::string listen_to_hosts(const std::string& address, int port, const KeyPair& own,
                              const Names& public_keys);

  // Before `start`, for one that listens and is not rank 0's.
  void connect_to_rank_0(const Address& address, int rank);

  // Before `start`.
  void set_tick_seconds(double seconds) { tick_seconds_ = seconds; }

  void start(const char* thread_name, Handlers handlers);

  // From any thread, towards rank 0. Never blocks.
  void post(Message message);

  // Spares the destructor its wait, when nothing that is unsent towards rank 0 matters.
  void abandon_unsent();

  // From a handler. False if the rank is not connected.
  bool send(int rank, std::span<const Message> messages);
  bool send(int rank, const Message& message) { return send(rank, std::span(&message, 1)); }

 private:
  struct Sockets;
  SocketLoop();
  void run(const Handlers& handlers);
  void receive_all(const Handlers& handlers);
  // Returns whether there was one.
  bool receive_packet(bool from_listener, const Handlers& handlers);
  // Returns whether to go on.
  bool send_posted();
  void wake() const;

  const std::unique_ptr<Sockets> sockets_;
  double tick_seconds_ = kHeartbeatSeconds;
  std::mutex mutex_;
  std::vector<Message> posted_;
  bool stopping_ = false;
  std::atomic<bool> abandon_unsent_ = false;
  std::thread thread_;
};

}  // namespace shardkeep
