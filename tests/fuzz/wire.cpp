// Whatever ranks send, the coordinator and a relay handle it or expel the sender, and what they
// send on can be decoded. An input is records, each after a byte with its length. An empty one lets
// time pass, and any other is a byte for the rank and a message as it goes over the wire.
#include <fstream>

#include "base/error.h"
#include "coordinator/coordinator.h"
#include "coordinator/host_relay.h"

namespace shardkeep {
namespace {

constexpr int kRanks = 3;

// Ranks 1 and 2 are on a second host.
class WiredJob {
 public:
  void receive(int rank, std::string_view bytes) {
    try {
      const Message message = decode_head(bytes);
      rank == 0 ? coordinator_.receive(0, message) : relay_.receive_from_rank(rank, message);
      // As each agent would, on the announcement.
      if (message.is<OpenRequest>()) message.as<OpenRequest>().spec.title();
    } catch (const std::exception& error) {
      rank == 0 ? coordinator_.expel(0, error.what()) : relay_.expel(rank, error.what());
    }
    deliver();
  }

  void tick() {
    relay_.tick(3);
    deliver();
    coordinator_.tick(3);
    deliver();
  }

 private:
  void deliver() {
    for (const Message& message : std::exchange(upwards_, {})) {
      try {
        for (const int rank : routes_.find_senders(1, message)) coordinator_.receive(rank, message);
      } catch (const std::exception& error) {
        coordinator_.expel(1, error.what());
      }
    }
    for (const Message& message : std::exchange(downwards_, {}))
      relay_.receive_from_coordinator(message);
  }

  static bool check(int rank, const Message& message) {
    const bool is_sound =
        decode_head(encode_head(message)).content.index() == message.content.index();
    if (rank < 0 || rank >= kRanks || !is_sound) std::abort();
    return true;
  }

  std::vector<Message> upwards_;
  std::vector<Message> downwards_;
  const std::vector<int> relays_{kNoRelay, 1, 1};
  Routes routes_{relays_, [this](int rank, const Message& message) {
                   if (rank != 0) downwards_.push_back(message);
                   return check(rank, message);
                 }};
  Coordinator coordinator_{{0, 0, 2}, {2, 6}, std::bind_front(&Routes::send, &routes_), relays_};
  HostRelay relay_{{1, 2},
                   [this](auto sent) { upwards_.insert(upwards_.end(), sent.begin(), sent.end()); },
                   check};
};

void play(std::string_view input) {
  WiredJob job;
  while (!input.empty()) {
    const std::string_view record = input.substr(1, static_cast<unsigned char>(input[0]));
    input.remove_prefix(1 + record.size());
    record.empty() ? job.tick()
                   : job.receive(static_cast<unsigned char>(record[0]) % kRanks, record.substr(1));
  }
}

// Each kind of message that a rank sends, in an order that gets somewhere.
void write_seeds(const Path& corpus) {
  const auto from = [](int rank, const Message& message) {
    const std::string record = static_cast<char>(rank) + encode_head(message);
    return static_cast<char>(record.size()) + record;
  };
  const char tick = 0;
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
                                << from(1, {RoundReport{false, counts}, 1}) << tick
                                << from(1, {TensorPieces{{0, 2}, {{"w", {0}, {1}}}}, 1})
                                << from(1, {FileCall(), 1}) << from(0, {FileReply(), 1})
                                << from(0, {RoundDecision(), 1}) << from(1, {SaveProposal{"d"}})
                                << from_all({TurnOffer{1, 1}}) << tick
                                << from(2, {Failure{1, "e"}, 1}) << from(0, {KeeperDropped()})
                                << from(2, {Closing{counts}}) << tick << from(1, {Stuck()})
                                << from(1, {Farewell{"f"}}) << tick;
  const Counter counter{5, 1, {3, 0, 1}, 1, -1, true};
  const Counter transfer{6, 1, {1, 2, 1}, 1, 2, false};
  std::ofstream(corpus / "gates") << start << from(0, {HostReached{5, 1, 2, 3}})
                                  << from(1, {CountersQuery()})
                                  << from(1, {HostCounters{{{0, false, {counter}}, {1, true}}}})
                                  << from(2, {HostCounters{{{2, false, {transfer}}}}}) << tick
                                  << from(0, {MissingRanks{counter}})
                                  << from(2, {HostReached{5, 1, 1, 3}});
  std::ofstream(corpus / "replicas") << start << from_all({TrackedOptimizers{{"o"}}})
                                     << from_all({Replicas{"o", 1, {{"w", 7}}}}) << tick;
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
