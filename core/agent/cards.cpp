#include "agent/cards.h"

#include <climits>

#include "base/wire.h"

namespace shardkeep {
namespace {

// A longer card, with long paths or an error's message, takes a second all-gather.
constexpr std::size_t kUsualCardBytes = 768;
// A large job gathers only the lengths first, since each byte costs every rank one for each other.
constexpr int kMostRanksOfSmallJob = 256;
constexpr std::size_t kStartBytes = 32;
constexpr std::size_t kMaxMessageBytes = PATH_MAX;

struct CardStart {
  std::string version;
  std::size_t bytes = 0;  // of what follows
  SHARDKEEP_FIELDS(version, bytes)
};

std::vector<std::string> gather_cards(const Trainer& trainer, const std::string& own) {
  const auto gather = [&](std::size_t bytes) {
    std::string padded = own;
    padded.resize(bytes);
    return trainer.all_gather(padded);
  };
  std::vector<std::string> all =
      gather(trainer.ranks() > kMostRanksOfSmallJob ? kStartBytes : kUsualCardBytes);
  const auto first = WireReader(all[0]).next<CardStart>();
  std::size_t longest = 0;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const auto start = WireReader(all[rank]).next<CardStart>();
    longest = std::max(longest, to_wire(start).size() + start.bytes);
    if (start.version == first.version) continue;
    throw Error(SK_ERROR_RANKS, "rank 0 has Shardkeep {} but rank {} has {}; install one version",
                first.version, rank, start.version);
  }
  if (longest > all[0].size()) all = gather(longest);
  return all;
}

}  // namespace

std::string encode_card(const Card& card) {
  const std::string bytes = to_wire(card);
  return to_wire(CardStart{SHARDKEEP_VERSION, bytes.size()}) + bytes;
}

Card decode_card(std::string_view bytes) {
  return WireReader(bytes).next<std::pair<CardStart, Card>>().second;
}

std::vector<Card> swap_cards(const Trainer& trainer, std::optional<Error> failure,
                             const std::function<Card()>& make) {
  Card own;
  try {
    if (!failure) own = make();
  } catch (...) {
    failure = current_error();
  }
  if (failure)
    own.failure = {failure->code(), std::string(failure->what()).substr(0, kMaxMessageBytes)};
  std::vector<std::string> all = gather_cards(trainer, encode_card(own));
  if (failure) throw Error(*failure);
  std::vector<Card> cards;
  cards.reserve(all.size());
  for (std::string& bytes : all) {
    const Card& card = cards.emplace_back(decode_card(std::exchange(bytes, {})));
    if (card.failure)
      throw card.failure->error().within(fmt::format("on rank {}", cards.size() - 1));
  }
  return cards;
}

}  // namespace shardkeep
