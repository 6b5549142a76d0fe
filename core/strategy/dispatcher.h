// Choosing each object's strategy by its distributed type.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "config/config.h"
#include "state/state.h"
#include "strategy/registry.h"
#include "strategy/strategy.h"

namespace shardkeep {

// Thread-safe.
class Dispatcher {
 public:
  // Throws if any searched file is no usable plugin, since it may be the one that the user meant,
  // and if the named strategy is missing or refuses its options.
  Dispatcher(FileSystem& files, const Config& config, int rank, int ranks);

  // The named strategy if it serves the object's type, else the first found that does.
  Strategy& choose(const Object& object);

  // For a model that no engine has sharded: the named strategy, or else the default.
  std::shared_ptr<Strategy> choose_to_shard();

  // Throws if the named strategy contradicts the engine of one of the models.
  void check_agreement(const State& tracked);

 private:
  std::shared_ptr<Strategy> instance_of(const LoadedPlugin& plugin);
  const LoadedPlugin& find_plugin(const Object& object) const;

  FileSystem& files_;
  const Registry registry_;
  const std::string config_source_;
  const int rank_;
  const int ranks_;
  const LoadedPlugin* named_ = nullptr;

  std::mutex mutex_;
  std::map<const LoadedPlugin*, std::shared_ptr<Strategy>> strategies_;
};

}  // namespace shardkeep
