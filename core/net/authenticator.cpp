#include "net/authenticator.h"

#include <array>
#include <zmq_addon.hpp>

#include "base/error.h"

namespace shardkeep {
namespace {

// The frames of a question, as in ZeroMQ's RFC 27.
enum QuestionFrame { kVersion, kQuestionId, kMechanism = 5, kPublicKey, kPassword };

}  // namespace

Authenticator::Authenticator(zmq::context_t& context, std::string token)
    : questions_(context, zmq::socket_type::rep), token_(std::move(token)) {
  questions_.set(zmq::sockopt::linger, 0);
  // ZeroMQ aborts if it cannot queue a question, and all ranks come at once.
  questions_.set(zmq::sockopt::rcvhwm, 0);
  questions_.bind("inproc://zeromq.zap.01");
}

void Authenticator::expect(const std::string& public_key) {
  std::array<std::uint8_t, 32> bytes{};
  if (public_key.size() * 4 != bytes.size() * 5 ||
      zmq_z85_decode(bytes.data(), public_key.c_str()) == nullptr) {
    throw Error(SK_ERROR_RANKS, "a rank's public key is malformed");
  }
  keys_.emplace(bytes.begin(), bytes.end());
}

void Authenticator::answer_all() {
  for (std::vector<zmq::message_t> question;
       zmq::recv_multipart(questions_, std::back_inserter(question), zmq::recv_flags::dontwait);
       question.clear()) {
    const std::string_view status = admits(question) ? "200" : "400";
    std::array<zmq::message_t, 6> answer{std::move(question.at(kVersion)),
                                         std::move(question.at(kQuestionId)),
                                         zmq::message_t(status)};
    zmq::send_multipart(questions_, answer);
  }
}

bool Authenticator::admits(const std::vector<zmq::message_t>& question) {
  const std::string_view mechanism = question.at(kMechanism).to_string_view();
  if (mechanism == "CURVE") return keys_.erase(question.at(kPublicKey).to_string()) > 0;
  return mechanism == "PLAIN" && question.at(kPassword).to_string_view() == token_;
}

}  // namespace shardkeep
