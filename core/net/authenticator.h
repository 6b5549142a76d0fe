// Answers ZeroMQ's questions (ZAP) of whom to let in. Nothing that a client sends reaches the
// coordinator, and nothing is sent to it, before this has admitted it.
#pragma once

#include <set>
#include <string>
#include <zmq.hpp>

namespace shardkeep {

// For one thread.
class Authenticator {
 public:
  // Make it before any socket of the context binds.
  Authenticator(zmq::context_t& context, std::string token);

  // The key admits one connection. Messages may be lost with one that breaks, so no second may take
  // its place.
  void expect(const std::string& public_key);

  void* handle() { return questions_.handle(); }
  void answer_all();

 private:
  bool admits(const std::vector<zmq::message_t>& question);

  zmq::socket_t questions_;
  const std::string token_;
  std::set<std::string> keys_;  // as bytes
};

}  // namespace shardkeep
