#include "agent/bootstrap.h"

#include <climits>
#include <map>

#include "agent/cards.h"
#include "base/checksum.h"
#include "io/url.h"
#include "net/network.h"
#include "system/descriptors.h"

namespace shardkeep {
namespace {

std::uint64_t digest_options(const Config& config) {
  Checksum options;
  options.add(fmt::format("{} {} {}\n", fmt::join(config.units, " "), config.unit_size.value_or(0),
                          config.compute_dtype));
  for (const Option& option : config.options) {
    options.add(fmt::format("{} {} {}\n", option.key, option.type, option.text));
  }
  return options.value();
}

Card make_card(const Config& config, const JobSetup& terms) {
  const CountersAddress counters = terms.counters ? terms.counters->address() : CountersAddress();
  const Automatic& automatic = config.automatic;
  Card card{.host = hash_of(network_identity()),
            .memory = hash_of(SharedCounters::host_identity()),
            .counters = {counters.counters, counters.sign_of_life},
            .public_key = terms.address.keys.public_key,
            .strategy = config.strategy.substr(0, NAME_MAX),
            .options = digest_options(config),
            .automatic = hash_of(to_wire(std::tie(automatic.every_steps, automatic.every_minutes,
                                                  automatic.trial, automatic.signals))),
            .gate = {terms.counters != nullptr, config.gate}};
  if (terms.listener) {
    card.terms = to_wire(Terms{terms.address.endpoint, terms.address.token, config.checkpoint_dir,
                               config.local_dir, terms.home.own_start});
  }
  return card;
}

void check_alike(const Card& first, const Card& card, int rank) {
  if (card.strategy != first.strategy || card.options != first.options) {
    throw Error(SK_ERROR_CONFIG,
                "rank 0 ('{}') and rank {} ('{}') differ in their strategy or its options; give "
                "all ranks the same configuration",
                first.strategy, rank, card.strategy);
  }
  if (card.automatic != first.automatic) {
    throw Error(
        SK_ERROR_CONFIG,
        "rank 0 and rank {} differ in their automatic saves; give all ranks the same configuration",
        rank);
  }
  if (card.gate != first.gate) {
    throw Error(SK_ERROR_CONFIG,
                "rank 0 and rank {} differ in control.gate; give all ranks the same configuration",
                rank);
  }
}

void find_neighbours(const std::vector<Card>& cards, int own_rank, JobSetup& terms) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, int> hosts;
  std::map<std::uint64_t, std::uint32_t> numbers;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const Card& card = cards[rank];
    terms.hosts.push_back(numbers.try_emplace(card.host, numbers.size()).first->second);
    terms.gate_hosts.push_back(hosts.try_emplace({card.host, card.memory}, rank).first->second);
    if (card.host == cards[own_rank].host) terms.ranks_on_host.add(rank);
  }
  terms.home.host = terms.ranks_on_host.list().front();
  std::map<int, CountersAddress> neighbours;
  for (const int rank : terms.ranks_on_host.list()) {
    if (terms.gate_hosts[rank] != terms.gate_hosts[own_rank]) continue;
    neighbours[rank] = {cards[rank].counters.first, cards[rank].counters.second};
  }
  if (terms.counters) terms.counters->connect(neighbours);
}

// Returns the public key of the lowest rank on each host but rank 0's.
Names choose_relays(const std::vector<Card>& cards, std::vector<int>& relays) {
  std::map<std::uint64_t, int> lowest;
  Names keys;
  relays.assign(cards.size(), kNoRelay);
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const int host = lowest.try_emplace(cards[rank].host, rank).first->second;
    if (host == 0) continue;
    if (host == rank) keys.push_back(cards[rank].public_key);
    if (host != rank) relays[host] = relays[rank] = host;
  }
  return keys;
}

// Rank 0 listens for the other hosts, and the relays for their ranks. That is before the cards are
// swapped, since nobody tries to connect twice on its own host.
Card listen_for_others(const Trainer& trainer, const Config& config, const Names& keys,
                       JobSetup& terms) {
  const int rank = trainer.rank();
  if (!keys.empty() && terms.address.keys.public_key.empty()) {
    throw Error(SK_ERROR_INTERNAL,
                "ZeroMQ was built without CURVE, which several hosts need; build Shardkeep "
                "against one that has it");
  }
  if (rank != 0 && terms.relays[rank] != rank) return {};
  const std::int64_t beside_ranks = rank == 0 ? std::ssize(keys) : kSocketDescriptors;
  require_descriptors(
      kSocketDescriptors + beside_ranks + terms.ranks_on_host.size() + kWorkingDescriptors,
      "a keeper");
  if (rank != 0)
    terms.listener = SocketLoop::listen(terms.address.for_relay(rank), trainer.ranks());
  if (rank != 0 || keys.empty()) return {};
  const Interface interface = choose_own_interface(config.interface);
  return {.terms = terms.listener->listen_to_hosts(interface.address, config.port,
                                                   terms.address.keys, keys)};
}

}  // namespace

Path RankPaths::spell(const Path& given) const {
  if (is_url(given)) return Url(given).path();
  check_local_path(given);
  Path full = std::filesystem::absolute(given);
  if (host != 0 && given.is_relative()) full = first_start / full.lexically_relative(own_start);
  full = full.lexically_normal();
  return full.has_filename() ? full : full.parent_path();
}

Path RankPaths::locate(const Path& given) const {
  return host == 0 ? absolute_path(given) : spell(given);
}

JobSetup agree_on_terms(const Trainer& trainer, const Config& config,
                        std::optional<Error> failure) {
  JobSetup terms;
  std::vector<Card> cards = swap_cards(trainer, std::move(failure), [&] {
    if (trainer.rank() == 0) {
      terms.address = Address::make_local();
      terms.listener = SocketLoop::listen(terms.address, trainer.ranks());
    }
    if (trainer.ranks() > 1) terms.address.keys = KeyPair::make();
    if (trainer.is_gated()) terms.counters = std::make_unique<SharedCounters>(trainer.rank());
    terms.home.own_start = std::filesystem::current_path();
    return make_card(config, terms);
  });

  for (int rank = 0; rank < std::ssize(cards); ++rank) check_alike(cards[0], cards[rank], rank);
  find_neighbours(cards, trainer.rank(), terms);
  const Names keys = choose_relays(cards, terms.relays);
  const std::string first_key = cards[0].public_key;
  const auto first = from_wire<Terms>(cards[0].terms);
  terms.address.endpoint = first.endpoint;
  terms.address.token = first.token;
  terms.checkpoint_dir = first.checkpoint_dir;
  terms.local_dir = first.local_dir;
  terms.home.first_start = first.start;
  if (keys.empty() && trainer.ranks() <= kMostConnectionsAtFirst) return terms;

  cards = {};
  cards = swap_cards(trainer, std::nullopt,
                     [&] { return listen_for_others(trainer, config, keys, terms); });
  terms.heartbeat_seconds = heartbeat_seconds_among(keys.size() + 1);
  if (terms.listener) terms.listener->set_tick_seconds(terms.heartbeat_seconds);
  if (terms.home.host == 0) return terms;
  terms.tcp_endpoint = cards[0].terms;
  const Address remote{terms.tcp_endpoint, first.token, first_key, terms.address.keys};
  if (terms.listener) terms.listener->connect_to_rank_0(remote, trainer.rank());
  const int relay = terms.relays[trainer.rank()];
  terms.address = relay == kNoRelay ? remote : terms.address.for_relay(relay);
  return terms;
}

}  // namespace shardkeep
