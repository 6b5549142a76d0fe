#include "strategy/dispatcher.h"

#include <algorithm>

namespace shardkeep {

Dispatcher::Dispatcher(FileSystem& files, const Config& config, int rank, int ranks)
    : files_(files),
      registry_(Registry::scan(files, config.plugin_dirs)),
      config_source_(config.source),
      rank_(rank),
      ranks_(ranks) {
  if (!registry_.problems.empty()) {
    throw Error(SK_ERROR_PLUGIN, "{}. Mend it, or move it out of the plugins directory.",
                fmt::join(registry_.problems, "; "));
  }
  if (config.strategy == kAutoStrategy) return;
  for (const LoadedPlugin& plugin : registry_.plugins) {
    if (plugin.name == config.strategy) named_ = &plugin;
  }
  if (named_ == nullptr) {
    throw Error(SK_ERROR_CONFIG, "{}: unknown strategy '{}'. {}", config.source, config.strategy,
                registry_.describe_search(files));
  }
  try {
    strategies_[named_] = std::make_shared<Strategy>(*named_, config.options, rank, ranks);
  } catch (const Error& error) {
    throw error.within(config.source);
  }
}

Strategy& Dispatcher::choose(const Object& object) { return *instance_of(find_plugin(object)); }

std::shared_ptr<Strategy> Dispatcher::choose_to_shard() {
  const Object model{.name = "the model",
                     .distributed_type = own_distributed_type(kDefaultSharding)};
  return instance_of(named_ != nullptr ? *named_ : find_plugin(model));
}

std::shared_ptr<Strategy> Dispatcher::instance_of(const LoadedPlugin& plugin) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Strategy>& strategy = strategies_[&plugin];
  if (!strategy)
    strategy = std::make_shared<Strategy>(plugin, std::vector<Option>(), rank_, ranks_);
  return strategy;
}

void Dispatcher::check_agreement(const State& tracked) {
  if (named_ == nullptr) return;
  const auto is_wrapped_model = [](const Object& object) {
    return object.kind == SK_KIND_MODEL && !object.has(SK_OBJECT_UNWRAPPED);
  };
  const bool in_use = std::any_of(tracked.begin(), tracked.end(), [&](const Object& object) {
    return is_wrapped_model(object) && named_->serves(object.distributed_type);
  });
  for (const Object& object : tracked) {
    if (!is_wrapped_model(object) || named_->serves(object.distributed_type)) continue;
    // A replicated model may sit beside the one that the name is about.
    if (in_use && !object.has(SK_OBJECT_SHARDED)) continue;
    throw Error(SK_ERROR_CONFIG,
                "{} names strategy '{}', which serves {}, but the engine of '{}' is of type '{}'. "
                "Set name = \"{}\" or \"auto\", or change the engine. An optimizer that decides "
                "the type must be tracked in the same call as its model.",
                config_source_, named_->name, list_names(named_->distributed_types), object.name,
                object.distributed_type, find_plugin(object).name);
  }
}

const LoadedPlugin& Dispatcher::find_plugin(const Object& object) const {
  const std::string& type = object.distributed_type;
  if (named_ != nullptr && named_->serves(type)) return *named_;
  const LoadedPlugin* first = nullptr;
  for (const LoadedPlugin& plugin : registry_.plugins) {
    if (!plugin.serves(type)) continue;
    if (first == nullptr) {
      first = &plugin;
    } else if (first->file.parent_path() == plugin.file.parent_path()) {
      throw Error(SK_ERROR_CONFIG,
                  "'{}' is of type '{}', which both '{}' and '{}' serve; set name under [strategy]",
                  object.name, type, first->name, plugin.name);
    }
  }
  if (first == nullptr) {
    throw Error(SK_ERROR_PLUGIN, "no strategy serves '{}', which is of distributed type '{}'. {}",
                object.name, type, registry_.describe_search(files_));
  }
  return *first;
}

}  // namespace shardkeep
