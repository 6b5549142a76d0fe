// The kinds of object that a keeper tracks.
#pragma once

#include <any>
#include <map>
#include <memory>
#include <string>

#include "shardkeep/libtorch/keeper.hpp"
#include "state/field_codec.h"

namespace shardkeep::detail {

using Objects = std::map<std::string, std::shared_ptr<Tracked>>;

struct Query {
  bool wants(std::uint32_t part) const { return (parts & part) != 0; }

  const std::string& name;
  std::uint32_t parts;
  const std::any& kept;
  const Objects& objects;  // all that are tracked
};

class Tracked {
 public:
  virtual ~Tracked() = default;

  // A copy of what moves on between steps. Runs at every mark.
  virtual std::any keep(const std::string& /*name*/) { return {}; }
  // Without SK_PART_REPLICATED, this may run beside the trainer's forward or backward.
  virtual Description describe(const Query& query) const = 0;
  // Changes nothing.
  virtual Restoration prepare_load(const Offer& offer, const Objects& objects) = 0;
};

class TrackedModel : public Tracked {
 public:
  explicit TrackedModel(std::shared_ptr<torch::nn::Module> module) : module(std::move(module)) {}

  std::any keep(const std::string& name) override;
  Description describe(const Query& query) const override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

  const std::shared_ptr<torch::nn::Module> module;
};

class ShardedModel;

// What a strategy keeps for a model that it shards. Core knows it, so this only passes calls on.
class TrackedStrategy : public Tracked {
 public:
  explicit TrackedStrategy(std::shared_ptr<ShardedModel> owner) : owner_(std::move(owner)) {}

  Description describe(const Query& query) const override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

 private:
  const std::shared_ptr<ShardedModel> owner_;
};

// Each goes with the first of these models that has it.
Objects find_strategy_states(const Objects& objects);

// Taken from the caller.
class TrackedFields : public Tracked {
 public:
  explicit TrackedFields(Fields fields) : fields_(std::move(fields)) {}

  Description describe(const Query& query) const override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

 protected:
  const Fields fields_;
};

// libtorch counts a step after it has set the rates and Python before, so last_epoch is one less.
class TrackedScheduler : public Tracked {
 public:
  explicit TrackedScheduler(unsigned& step_count) : step_count_(step_count) {}

  Description describe(const Query& query) const override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

 private:
  unsigned& step_count_;
};

class TrackedPerRank : public TrackedFields {
 public:
  using TrackedFields::TrackedFields;

  std::any keep(const std::string& name) override;
  Description describe(const Query& query) const override;
};

// By the keys that Python has for them.
using Generators = std::map<std::string, at::Generator>;

class TrackedGenerators : public TrackedPerRank {
 public:
  TrackedGenerators(Generators generators, int rank)
      : TrackedPerRank(Fields()), generators_(std::move(generators)), rank_(rank) {}

  std::any keep(const std::string& name) override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

 private:
  Generators generators_;
  const int rank_;
};

}  // namespace shardkeep::detail
