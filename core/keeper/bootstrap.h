// The one use of the trainer's collectives: finding the coordinator.
#pragma once

#include <optional>

#include "base/error.h"
#include "config/config.h"
#include "control/socket_loop.h"
#include "keeper/trainer.h"

namespace shardkeep {

// What rank 0 decides for all.
struct Terms {
  Address address;
  Path checkpoint_dir;
};

// All ranks. One that could not set itself up passes its `failure`, so that no other waits for it.
// Throws on every rank if any failed, or if they differ in host or strategy.
Terms agree_on_terms(const Trainer& trainer, const Config& config, const Address& address,
                     const std::optional<Error>& failure);

}  // namespace shardkeep
