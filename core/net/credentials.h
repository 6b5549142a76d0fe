// How a rank finds the coordinator, and proves that it belongs to the job.
#pragma once

#include <string>

namespace shardkeep {

// For ZeroMQ's CURVE, as Z85 text. The secret key never leaves its process.
struct KeyPair {
  std::string public_key;
  std::string secret_key;

  // Both are empty if ZeroMQ was built without CURVE.
  static KeyPair make();
};

struct Address {
  std::string endpoint;
  std::string token;       // the job's secret, which admits a rank on the listener's host
  std::string server_key;  // on another host: the coordinator's public key
  KeyPair keys;            // and this rank's own

  // A socket in Linux's abstract namespace: reachable from this host only, and leaves no file.
  static Address make_local();
  // That of a relay, on its own host.
  Address for_relay(int rank) const { return {endpoint + '-' + std::to_string(rank), token}; }
};

}  // namespace shardkeep
