// Who gets into the control channel, on sockets of the test's own.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>
#include <zmq.h>

#include <condition_variable>
#include <mutex>
#include <semaphore>

#include "net/network.h"
#include "net/packet.h"
#include "net/socket_loop.h"
#include "support/support.h"

namespace shardkeep {
namespace {

// What a loop has received.
class Inbox {
 public:
  void attach(SocketLoop& loop, bool echoes) {
    const auto on_message = [this, &loop, echoes](int rank, const Message& message) {
      if (echoes) loop.send(rank, message);
      add(fmt::format("{}: {} {}", rank, message.as<JobWarning>().text.size(),
                      message.payload->size()));
    };
    loop.abandon_unsent();
    loop.start("test", {on_message, [](double) {},
                        [this](int rank, const Error&) { add(fmt::format("{}: fault", rank)); }});
  }

  Names wait_for(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return entries_.size() >= count; });
    return entries_;
  }

 private:
  void add(std::string entry) {
    const std::lock_guard lock(mutex_);
    entries_.push_back(std::move(entry));
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Names entries_;
};

std::string packet_of(const Message& message) {
  Frames frames;
  encode_packet(std::span(&message, 1), frames);
  return frames.at(0).to_string();
}

// A client that has a rank's identity, and is whatever else its options make it.
class Stranger {
 public:
  Stranger(const Address& address, const std::map<int, std::string>& options,
           const Names& frames = {packet_of({JobWarning()})}) {
    const int zero = 0;
    zmq_setsockopt(socket_, ZMQ_LINGER, &zero, sizeof zero);
    const std::string identity = address.token + "/2";
    zmq_setsockopt(socket_, ZMQ_ROUTING_ID, identity.data(), identity.size());
    for (const auto& [option, value] : options) {
      EXPECT_EQ(zmq_setsockopt(socket_, option, value.data(), value.size()), 0);
    }
    zmq_socket_monitor(socket_, "inproc://events", ZMQ_EVENT_DISCONNECTED | kHandshakeEvents);
    zmq_connect(events_, "inproc://events");
    zmq_connect(socket_, address.endpoint.c_str());
    for (const std::string& frame : frames) {
      zmq_send(socket_, frame.data(), frame.size(),
               ZMQ_DONTWAIT | (&frame == &frames.back() ? 0 : ZMQ_SNDMORE));
    }
  }
  ~Stranger() {
    zmq_socket_monitor(socket_, nullptr, 0);
    zmq_close(events_);
    zmq_close(socket_);
    zmq_ctx_term(context_);
  }
  Stranger(const Stranger&) = delete;
  Stranger& operator=(const Stranger&) = delete;

  bool gets_in() {
    std::uint16_t event = 0;
    zmq_recv(events_, &event, sizeof event, 0);
    return event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
  }

 private:
  static constexpr int kHandshakeEvents =
      ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH |
      ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;

  void* const context_ = zmq_ctx_new();
  void* const socket_ = zmq_socket(context_, ZMQ_DEALER);
  void* const events_ = zmq_socket(context_, ZMQ_PAIR);
};

class Channel : public ::testing::Test {
 protected:
  Channel() {
    const KeyPair own = KeyPair::make();
    remote = {
        coordinator->listen_to_hosts("127.0.0.1", 0, own, {member.public_key, spare.public_key}),
        local.token, own.public_key, member};
    inbox.attach(*coordinator, true);
  }

  std::map<int, std::string> with_keys(const KeyPair& keys) const {
    return {{ZMQ_CURVE_SERVERKEY, remote.server_key},
            {ZMQ_CURVE_PUBLICKEY, keys.public_key},
            {ZMQ_CURVE_SECRETKEY, keys.secret_key}};
  }
  static std::map<int, std::string> with_password(const std::string& password) {
    return {{ZMQ_PLAIN_USERNAME, "rank"}, {ZMQ_PLAIN_PASSWORD, password}};
  }

  // Sends a message that takes several frames from each listener's rank, and gets it back.
  void expect_only_ranks_to_be_heard() {
    Names expected;
    for (const int rank : {0, 1}) {
      Inbox echoes;
      const auto loop = SocketLoop::connect(rank == 0 ? local : remote, rank);
      echoes.attach(*loop, false);
      loop->post(
          {JobWarning{std::string(600'000, 'a')}, 1, make_payload(std::string(1'000'000, 'b'))});
      EXPECT_THAT(echoes.wait_for(1), ElementsAre("0: 600000 1000000"));
      expected.push_back(fmt::format("{}: 600000 1000000", rank));
    }
    EXPECT_EQ(inbox.wait_for(2), expected);
  }

  // Returns once the listener has hung up.
  void send_raw(const std::string& bytes) const {
    const int port = std::stoi(remote.endpoint.substr(remote.endpoint.rfind(':') + 1));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    const int raw = ::socket(AF_INET, SOCK_STREAM, 0);
    ASSERT_EQ(::connect(raw, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ::send(raw, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (!bytes.ends_with(kHugeFrame)) ::shutdown(raw, SHUT_WR);
    std::array<char, 256> reply{};
    std::size_t received = 0;
    for (ssize_t got = 0; (got = ::recv(raw, reply.data(), reply.size(), 0)) > 0;) received += got;
    ::close(raw);
    EXPECT_LE(received, kGreetingBytes);
  }

  static constexpr std::size_t kGreetingBytes = 64;
  // A command that claims 1 GiB.
  static constexpr std::string_view kHugeFrame{"\x06\0\0\0\0\x40\0\0\0", 9};

  const KeyPair member = KeyPair::make();
  const KeyPair spare = KeyPair::make();
  const Address local = Address::make_local();
  Address remote;
  Inbox inbox;
  const std::unique_ptr<SocketLoop> coordinator = SocketLoop::listen(local, 3);
};

TEST_F(Channel, AClientWithoutTheKeyIsTurnedAwayBeforeItIsHeard) {
  EXPECT_FALSE(Stranger(local, {}).gets_in());
  EXPECT_FALSE(Stranger(local, with_password("guess")).gets_in());
  EXPECT_FALSE(Stranger(local, with_keys(spare)).gets_in());
  EXPECT_FALSE(Stranger(remote, {}).gets_in());
  // All that the bootstrap sends over the network does not help.
  EXPECT_FALSE(Stranger(remote, with_password(local.token)).gets_in());
  EXPECT_FALSE(Stranger(remote, with_keys(KeyPair::make())).gets_in());
  EXPECT_FALSE(
      Stranger(remote, with_keys({member.public_key, KeyPair::make().secret_key})).gets_in());
  expect_only_ranks_to_be_heard();
}

TEST_F(Channel, AKeyOpensOneConnection) {
  EXPECT_TRUE(Stranger(remote, with_keys(spare), {}).gets_in());
  EXPECT_FALSE(Stranger(remote, with_keys(spare)).gets_in());
  expect_only_ranks_to_be_heard();
}

TEST_F(Channel, NoBytesFromAStrangerDoHarmOrGetMoreThanAGreeting) {
  std::string greeting(
      "\xff\0\0\0\0\0\0\0\0\x7f\x03\x01"
      "CURVE",
      17);
  greeting.resize(kGreetingBytes);
  send_raw(greeting + std::string(kHugeFrame));
  send_raw("GET / HTTP/1.1\r\n\r\n");
  Dice dice;
  for (int trial = 0; trial < 200; ++trial) {
    // Also as the older protocols, which have no authentication.
    std::string bytes = greeting.substr(0, dice.roll(0, 1) * dice.roll(9, kGreetingBytes));
    if (trial % 2 == 0) bytes = greeting + "\x04\xc8\x05HELLO\x01";
    for (auto left = dice.roll(0, 300); left > 0; --left) {
      bytes += static_cast<char>(dice.roll(0, 1) * dice.roll(0, 255));
    }
    send_raw(bytes);
  }
  expect_only_ranks_to_be_heard();
}

TEST_F(Channel, AMalformedMessageFromARankIsAFaultOfThatRank) {
  const Stranger rank(local, with_password(local.token), {std::string(100'000, '\x91'), ""});
  EXPECT_THAT(inbox.wait_for(1), ElementsAre("2: fault"));
}

TEST(Packet, GivesBackItsMessagesWhereverTheirFramesEnd) {
  std::vector<Message> messages;
  for (const std::size_t bytes : {0UL, 5UL, kFrameBytes, 3UL, kFrameBytes + 1, 0UL}) {
    const std::string text(bytes, static_cast<char>('a' + messages.size()));
    messages.push_back({JobWarning{text}, bytes, make_payload(text), {1, 2, 7}});
  }
  Frames frames;
  encode_packet(messages, frames);
  const std::vector<Message> decoded = decode_packet(frames);
  ASSERT_EQ(decoded.size(), messages.size());
  for (std::size_t i = 0; i < decoded.size(); ++i) {
    EXPECT_TRUE(encode_head(decoded[i]) == encode_head(messages[i])) << i;
    EXPECT_TRUE(decoded[i].bytes() == messages[i].bytes()) << i;
  }
  frames.erase(frames.end() - 2, frames.end());
  EXPECT_THROW(decode_packet(frames), Error);
}

TEST(LocalChannel, ARankDoesNotJoinWhoeverTakesRank0sPlace) {
  const Address address = Address::make_local();
  Inbox first_inbox;
  auto first = SocketLoop::listen(address, 2);
  first_inbox.attach(*first, false);
  std::counting_semaphore<> ticks{0};
  const auto survivor = SocketLoop::connect(address, 0);
  survivor->abandon_unsent();
  const auto on_tick = [&](double) {
    survivor->post({});
    ticks.release();
  };
  survivor->start("test", {[](int, const Message&) {}, on_tick, [](int, const Error&) {}});
  first_inbox.wait_for(1);
  first.reset();

  Inbox inbox;
  const auto second = SocketLoop::listen(address, 2);
  inbox.attach(*second, false);
  while (ticks.try_acquire()) continue;
  for (int tick = 0; tick < 3; ++tick) ticks.acquire();  // ZeroMQ would be back within 0.2 s
  EXPECT_THAT(inbox.wait_for(0), IsEmpty());
}

TEST(LocalChannel, ARankGetsWhatRank0SentBeforeItWent) {
  const Address address = Address::make_local();
  auto coordinator = SocketLoop::listen(address, 1);
  std::binary_semaphore greeted{0};
  std::binary_semaphore busy{0};
  std::binary_semaphore gone{0};
  std::binary_semaphore received{0};
  const auto late = SocketLoop::connect(address, 0);
  late->abandon_unsent();
  const auto ignore = [](int, const Error&) {};
  coordinator->start("test",
                     {[&](int, const Message&) { greeted.release(); }, [](double) {}, ignore});
  const auto on_tick = [&](double) {
    if (!greeted.try_acquire()) return;
    busy.release();
    gone.acquire();
  };
  late->start("test", {[&](int, const Message&) { received.release(); }, on_tick, ignore});
  late->post({});
  busy.acquire();
  coordinator->post({});
  coordinator.reset();
  gone.release();
  EXPECT_TRUE(received.try_acquire_for(std::chrono::seconds(30)));
}

TEST(Network, TheInterfaceIsChosenAsGlooAndNcclChooseTheirs) {
  std::vector<Interface> host{{"lo", "127.0.0.1", true},
                              {"docker0", "172.17.0.1"},
                              {"eth10", "10.0.0.2"},
                              {"eth1", "10.0.0.1"},
                              {"ib0", "10.1.0.1"}};
  const auto chosen = [&](const InterfaceSettings& wishes) {
    return choose_interface(host, wishes).name;
  };
  EXPECT_EQ(chosen({"lo", "eth1", "ib"}), "lo");
  EXPECT_EQ(chosen({"10.0.0.1"}), "eth1");
  EXPECT_EQ(chosen({"", "eth1,eth10", "ib"}), "eth1");
  EXPECT_EQ(chosen({"", "lo", "eth1"}), "eth10");
  EXPECT_EQ(chosen({"", "", "=eth1"}), "eth1");
  EXPECT_EQ(chosen({"", "", "^docker,eth"}), "ib0");
  EXPECT_EQ(chosen({"", "", "^=docker0,eth10"}), "eth1");
  EXPECT_EQ(chosen({"", "", "", {"10.0.0.1"}}), "eth1");
  EXPECT_EQ(chosen({"", "", "", {"127.0.0.1"}}), "ib0");
  host.pop_back();
  EXPECT_EQ(chosen({}), "eth10");
  host.resize(1);
  EXPECT_THAT(message_of([&] { chosen({}); }), HasSubstr("has only lo (127.0.0.1)"));
}

}  // namespace
}  // namespace shardkeep
