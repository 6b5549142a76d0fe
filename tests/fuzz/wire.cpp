// Whatever ranks send, the coordinator handles it or expels the sender, and what it sends on can be
// decoded. An input is lines: "t" lets time pass, and any other is a rank's digit and a message,
// as it goes over the wire or as JSON, which mutates better.
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "coordinator/coordinator.h"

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
    if (message.is<OpenRequest>()) message.as<OpenRequest>().spec.title();
  } catch (const std::exception& error) {
    coordinator.expel(rank, error.what());
  }
}

void play(const std::string& input) {
  Coordinator coordinator({0, 0, 2}, {2, 6}, [](int rank, const Message& message) {
    if (rank < 0 || rank >= kRanks) std::abort();
    if (rank == 0 && decode_head(encode_head(message)).content.index() != message.content.index())
      std::abort();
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

// Each kind of message that a rank sends, in an order that gets somewhere.
void write_seeds(const Path& corpus) {
  const auto from = [](int rank, const Message& message) {
    return fmt::format("{}{}\n", rank, unpack(encode_head(message)).dump());
  };
  const auto from_all = [&](const Message& message) {
    return from(0, message) + from(1, message) + from(2, message);
  };
  const Counts counts{{"0", 1}};
  const std::string start =
      from_all({Heartbeat{1, "a", false, counts, "b", GateWait{"g", "0", 3}}}) +
      from_all({Welcome()});
  const Spec spec{.path = "/a", .position = {0, {{"o", 1}}}, .step = 1};
  std::ofstream(corpus / "job") << start << from(1, {OpenRequest{0, spec}})
                                << from(0, {RequestKnown(), 1})
                                << from(1, {RoundReport{false, counts}, 1}) << "t\n"
                                << from(1, {TensorPieces{{0, 2}, {{"w", {0}, {1}}}}, 1})
                                << from(1, {FileCall(), 1}) << from(0, {FileReply(), 1})
                                << from(0, {RoundDecision(), 1}) << from(1, {SaveProposal{"d"}})
                                << from_all({TurnOffer{1, 1}}) << "t\n"
                                << from(2, {Failure{1, "e"}, 1}) << from(0, {KeeperDropped()})
                                << from(2, {Closing{counts}}) << "t\n"
                                << from(1, {Stuck()}) << from(1, {Farewell{"f"}}) << "t\n";
  const Counter counter{5, 1, {3, 0, 1}, 1, -1, true};
  const Counter transfer{6, 1, {1, 2, 1}, 1, 2, false};
  std::ofstream(corpus / "gates") << start << from(0, {HostReached{5, 1, 2, 3}})
                                  << from(1, {CountersQuery()})
                                  << from(1, {HostCounters{{{0, false, {counter}}, {1, true}}}})
                                  << from(2, {HostCounters{{{2, false, {transfer}}}}}) << "t\n"
                                  << from(0, {MissingRanks{counter}})
                                  << from(2, {HostReached{5, 1, 1, 3}});
  std::ofstream(corpus / "replicas") << start << from_all({TrackedOptimizers{{"o"}}})
                                     << from_all({Replicas{"o", 1, {{"w", 7}}}}) << "t\n";
}

}  // namespace
}  // namespace shardkeep

// The first argument is the corpus, unless it is an input to repeat.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  if (*count > 1 && std::filesystem::is_directory((*arguments)[1]))
    shardkeep::write_seeds((*arguments)[1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardkeep::play({reinterpret_cast<const char*>(data), size});
  return 0;
}
