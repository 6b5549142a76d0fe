#include "keeper/bootstrap.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>

#include "base/checksum.h"

namespace shardkeep {
namespace {

// A card has room for the longest path, or for an error's message.
constexpr std::size_t kMaxMessageBytes = PATH_MAX;
constexpr std::size_t kCardBytes = 2 * kMaxMessageBytes;

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

Json make_card(const Config& config, const Address& address, const std::optional<Error>& failure) {
  if (failure) {
    return {{"code", failure->code()},
            {"failure", std::string(failure->what()).substr(0, kMaxMessageBytes)}};
  }
  Checksum options;
  options.add(fmt::format("{} {} {}\n", fmt::join(config.units, " "), config.unit_size.value_or(0),
                          config.compute_dtype));
  for (const Option& option : config.options) {
    options.add(fmt::format("{} {} {}\n", option.key, option.type, option.text));
  }
  return {{"host", host_name()},        {"strategy", config.strategy.substr(0, NAME_MAX)},
          {"options", options.value()}, {"endpoint", address.endpoint},
          {"token", address.token},     {"dir", config.checkpoint_dir.string()}};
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

}  // namespace

Terms agree_on_terms(const Trainer& trainer, const Config& config, const Address& address,
                     const std::optional<Error>& failure) {
  const std::vector<Json> cards = swap_cards(trainer, make_card(config, address, failure));
  if (failure) throw Error(*failure);
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    if (!cards[rank].contains("failure")) continue;
    const std::string message = cards[rank].at("failure");
    throw Error(cards[rank].at("code"), "on rank {}: {}", rank, message);
  }
  const Json& first = cards[0];
  for (int rank = 1; rank < std::ssize(cards); ++rank) {
    const Json& card = cards[rank];
    if (card.at("host") != first.at("host")) {
      throw Error(SK_ERROR_RANKS,
                  "rank 0 is on host {} and rank {} on host {}, but all ranks must share one host",
                  first.at("host").get<std::string>(), rank, card.at("host").get<std::string>());
    }
    if (card.at("strategy") != first.at("strategy") || card.at("options") != first.at("options")) {
      throw Error(SK_ERROR_CONFIG,
                  "rank 0 ('{}') and rank {} ('{}') differ in their strategy or its options; give "
                  "all ranks the same configuration",
                  first.at("strategy").get<std::string>(), rank,
                  card.at("strategy").get<std::string>());
    }
  }
  return {{first.at("endpoint"), first.at("token")}, first.at("dir").get<std::string>()};
}

}  // namespace shardkeep
