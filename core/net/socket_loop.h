// A thread that owns one ZeroMQ socket.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "net/credentials.h"
#include "protocol/message.h"

namespace shardkeep {

// The most that one takes, beside a coordinator's one for each rank.
inline constexpr int kSocketDescriptors = 12;

class SocketLoop {
 public:
  // All run on the loop's thread, and must not wait for the trainer: it may hold Python's lock
  // for long, and the heartbeats would stop. On a rank's socket, the rank is always 0.
  struct Handlers {
    std::function<void(int rank, const Message&)> on_message;
    std::function<void(double elapsed_seconds)> on_tick;
    // For a message that is malformed, or on which `on_message` threw.
    std::function<void(int rank, const Error&)> on_fault;
  };

  static std::unique_ptr<SocketLoop> listen(const Address& address, int ranks);
  static std::unique_ptr<SocketLoop> connect(const Address& address, int rank);

  // Stops the thread after it has sent what was posted, waiting briefly for that to leave.
  ~SocketLoop();

  // Before `start`: also listens on an IP address, for the holders of these public keys. Port 0
  // stands for any. Returns the endpoint.
  std::string listen_to_hosts(const std::string& address, int port, const KeyPair& own,
                              const Names& public_keys);

  void start(const char* thread_name, Handlers handlers);

  // From any thread, on a rank's socket. Never blocks.
  void post(Message message);

  // Spares the destructor its wait, when nothing that is unsent matters.
  void abandon_unsent();

  // From a handler. False if the rank is not connected.
  bool send(int rank, const Message& message);

 private:
  struct Socket;
  explicit SocketLoop(std::unique_ptr<Socket> socket);
  void run(const Handlers& handlers);
  void receive_all(const Handlers& handlers);
  // Returns whether to go on.
  bool send_posted();
  void wake() const;

  const std::unique_ptr<Socket> socket_;
  std::mutex mutex_;
  std::deque<Message> posted_;
  bool stopping_ = false;
  bool abandon_unsent_ = false;
  std::thread thread_;
};

}  // namespace shardkeep
