#include "net/credentials.h"

#include <zmq.h>

#include <array>

#include "base/text.h"

namespace shardkeep {

KeyPair KeyPair::make() {
  constexpr std::size_t kKeyLetters = 40;
  std::array<char, kKeyLetters + 1> public_key{};
  std::array<char, kKeyLetters + 1> secret_key{};
  zmq_curve_keypair(public_key.data(), secret_key.data());
  return {public_key.data(), secret_key.data()};
}

Address Address::make_local() {
  constexpr std::size_t kTokenDigits = 32;
  return {"ipc://@shardkeep-" + random_token(kTokenDigits), random_token(kTokenDigits)};
}

}  // namespace shardkeep
