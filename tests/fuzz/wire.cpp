// Whatever ranks send, the coordinator handles it or expels the sender, and what it sends on can be
// decoded. An input is lines: "t" lets time pass, and any other is a rank's digit and a message,
// as it goes over the wire or as JSON, which mutates better.
#include <sstream>

#include "base/error.h"
#include "coordinator/coordinator.h"
#include "readiness/spec.h"

namespace shardkeep {
namespace {

constexpr int kRanks = 3;

void receive(Coordinator& coordinator, const std::string& line) {
  const int rank = static_cast<unsigned char>(line[0]) % kRanks;
  try {
    const std::string bytes = line.substr(1);
    const Message message =
        decode_head(bytes.starts_with('[') ? pack(parse_json(bytes, SK_ERROR_CALL)) : bytes);
    coordinator.receive(rank, message);
    // As each agent would, on the announcement.
    if (message.type == MessageType::kOpen) message.fields.at("spec").get<Spec>().title();
  } catch (const std::exception& error) {
    coordinator.expel(rank, error.what());
  }
}

void play(const std::string& input) {
  Coordinator coordinator({0, 0, 2}, {2, 6}, [](int rank, const Message& message) {
    if (rank < 0 || rank >= kRanks) std::abort();
    if (rank == 0 && decode_head(encode_head(message)).type != message.type) std::abort();
    return true;
  });
  std::istringstream lines(input);
  for (std::string line; std::getline(lines, line);) {
    if (line == "t") {
      coordinator.tick(3);
    } else if (!line.empty()) {
      receive(coordinator, line);
    }
  }
}

}  // namespace
}  // namespace shardkeep

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardkeep::play({reinterpret_cast<const char*>(data), size});
  return 0;
}
