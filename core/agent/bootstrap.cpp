#include "agent/bootstrap.h"

#include <climits>
#include <cstring>
#include <map>

#include "base/checksum.h"
#include "io/url.h"
#include "net/network.h"

namespace shardkeep {
namespace {

// A card has room for two of the longest paths, or for an error's message.
constexpr std::size_t kMaxMessageBytes = PATH_MAX;
constexpr std::size_t kCardBytes = 3 * kMaxMessageBytes;

std::uint64_t digest_options(const Config& config) {
  Checksum options;
  options.add(fmt::format("{} {} {}\n", fmt::join(config.units, " "), config.unit_size.value_or(0),
                          config.compute_dtype));
  for (const Option& option : config.options) {
    options.add(fmt::format("{} {} {}\n", option.key, option.type, option.text));
  }
  return options.value();
}

Json make_card(const Config& config, const JobSetup& terms) {
  const CountersAddress counters = terms.counters ? terms.counters->address() : CountersAddress();
  const Automatic& automatic = config.automatic;
  return {{"version", SHARDKEEP_VERSION},
          {"host", network_identity()},
          {"memory", SharedCounters::host_identity()},
          {"counters", {counters.counters, counters.sign_of_life}},
          {"gate", {terms.counters != nullptr, config.gate}},
          {"strategy", config.strategy.substr(0, NAME_MAX)},
          {"options", digest_options(config)},
          {"automatic",
           {automatic.every_steps, automatic.every_minutes, automatic.trial, automatic.signals}},
          {"endpoint", terms.address.endpoint},
          {"token", terms.address.token},
          {"key", terms.address.keys.public_key},
          {"local_dir", config.local_dir.string()},
          {"dir", config.checkpoint_dir.string()},
          {"start", terms.home.own_start.string()}};
}

std::vector<Json> swap_cards(const Trainer& trainer, const Json& card) {
  const std::string packed = pack(card);
  const auto length = static_cast<std::uint32_t>(packed.size());
  std::string padded(sizeof length, '\0');
  std::memcpy(padded.data(), &length, sizeof length);
  padded += packed;
  padded.resize(kCardBytes);

  std::vector<Json> cards;
  for (const std::string& theirs : trainer.all_gather(padded)) {
    std::uint32_t bytes = 0;
    std::memcpy(&bytes, theirs.data(), sizeof bytes);
    cards.push_back(unpack(std::string_view(theirs).substr(sizeof bytes, bytes)));
  }
  return cards;
}

// Every rank's card, unless one has failed, before or while making its own.
std::vector<Json> swap_or_fail(const Trainer& trainer, std::optional<Error> failure,
                               const std::function<Json()>& make) {
  Json card;
  try {
    if (!failure) card = make();
  } catch (...) {
    failure = current_error();
  }
  if (failure) {
    card = {{"code", failure->code()},
            {"failure", std::string(failure->what()).substr(0, kMaxMessageBytes)}};
  }
  std::vector<Json> cards = swap_cards(trainer, card);
  if (failure) throw Error(*failure);
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    if (!cards[rank].contains("failure")) continue;
    const std::string message = cards[rank].at("failure");
    throw Error(cards[rank].at("code"), "on rank {}: {}", rank, message);
  }
  return cards;
}

void check_alike(const Json& first, const Json& card, int rank) {
  const auto text = [](const Json& of, const char* key) { return of.at(key).get<std::string>(); };
  if (card.at("version") != first.at("version")) {
    throw Error(SK_ERROR_RANKS, "rank 0 has Shardkeep {} but rank {} has {}; install one version",
                text(first, "version"), rank, text(card, "version"));
  }
  if (card.at("strategy") != first.at("strategy") || card.at("options") != first.at("options")) {
    throw Error(SK_ERROR_CONFIG,
                "rank 0 ('{}') and rank {} ('{}') differ in their strategy or its options; give "
                "all ranks the same configuration",
                text(first, "strategy"), rank, text(card, "strategy"));
  }
  if (card.at("automatic") != first.at("automatic")) {
    throw Error(
        SK_ERROR_CONFIG,
        "rank 0 and rank {} differ in their automatic saves; give all ranks the same configuration",
        rank);
  }
  if (card.at("gate") != first.at("gate")) {
    throw Error(SK_ERROR_CONFIG,
                "rank 0 and rank {} differ in control.gate; give all ranks the same configuration",
                rank);
  }
}

void find_neighbours(const std::vector<Json>& cards, int own_rank, JobSetup& terms) {
  std::map<std::pair<std::string, std::string>, int> hosts;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const Json& card = cards[rank];
    terms.gate_hosts.push_back(
        hosts.try_emplace({card.at("host"), card.at("memory")}, rank).first->second);
    terms.ranks_on_host += card.at("host") == cards[own_rank].at("host") ? 1 : 0;
  }
  std::map<int, CountersAddress> neighbours;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    if (terms.gate_hosts[rank] != terms.gate_hosts[own_rank]) continue;
    const Json& address = cards[rank].at("counters");
    neighbours[rank] = {address.at(0), address.at(1)};
  }
  if (terms.counters) terms.counters->connect(neighbours);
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
  const std::vector<Json> cards = swap_or_fail(trainer, std::move(failure), [&] {
    if (trainer.rank() == 0) {
      terms.address = Address::make_local();
      terms.listener = SocketLoop::listen(terms.address, trainer.ranks());
    }
    if (trainer.ranks() > 1) terms.address.keys = KeyPair::make();
    if (trainer.is_gated()) terms.counters = std::make_unique<SharedCounters>(trainer.rank());
    terms.home.own_start = std::filesystem::current_path();
    return make_card(config, terms);
  });

  const Json& first = cards[0];
  std::map<std::string, int> hosts;
  Names remote_keys;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    check_alike(first, cards[rank], rank);
    const int host = hosts.try_emplace(cards[rank].at("host"), rank).first->second;
    if (host != 0) remote_keys.push_back(cards[rank].at("key"));
    if (rank == trainer.rank()) terms.home.host = host;
  }
  find_neighbours(cards, trainer.rank(), terms);
  terms.address.endpoint = first.at("endpoint");
  terms.address.token = first.at("token");
  terms.checkpoint_dir = first.at("dir").get<std::string>();
  terms.local_dir = first.at("local_dir").get<std::string>();
  terms.home.first_start = first.at("start").get<std::string>();
  if (remote_keys.empty()) return terms;

  const std::vector<Json> endpoints = swap_or_fail(trainer, std::nullopt, [&] {
    if (terms.address.keys.public_key.empty()) {
      throw Error(SK_ERROR_INTERNAL,
                  "ZeroMQ was built without CURVE, which several hosts need; build Shardkeep "
                  "against one that has it");
    }
    if (!terms.listener) return Json::object();
    const Interface interface = choose_own_interface(config.interface);
    return Json{{"endpoint", terms.listener->listen_to_hosts(interface.address, config.port,
                                                             terms.address.keys, remote_keys)}};
  });
  if (terms.home.host != 0) {
    terms.address.endpoint = endpoints[0].at("endpoint");
    terms.address.server_key = first.at("key");
  }
  return terms;
}

}  // namespace shardkeep
