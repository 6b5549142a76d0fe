// What each rank tells all others through the trainer's all-gather.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "protocol/request_messages.h"
#include "trainer/trainer.h"

namespace shardkeep {

// Every rank gets every card, so they are small.
struct Card {
  std::optional<Failure> failure;  // to set itself up; then the rest is unknown
  std::uint64_t host = 0;
  std::uint64_t memory = 0;  // equal on a host for ranks that can share some
  std::pair<int, int> counters;
  std::string public_key;
  // What all ranks must agree on.
  std::string strategy;
  std::uint64_t options = 0;
  std::uint64_t automatic = 0;
  std::pair<bool, bool> gate;
  std::string terms;  // rank 0's
  SHARDKEEP_FIELDS(failure, host, memory, counters, public_key, strategy, options, automatic, gate,
                   terms)
};

struct Terms {
  std::string endpoint;
  std::string token;
  Path checkpoint_dir;
  Path local_dir;
  Path start;
  SHARDKEEP_FIELDS(endpoint, token, checkpoint_dir, local_dir, start)
};

// With its length and Shardkeep's version before it.
std::string encode_card(const Card& card);
// It may be padded.
Card decode_card(std::string_view bytes);

// All ranks. Throws on all if one has a `failure`, or cannot make its card.
std::vector<Card> swap_cards(const Trainer& trainer, std::optional<Error> failure,
                             const std::function<Card()>& make);

}  // namespace shardkeep
