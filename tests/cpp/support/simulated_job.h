// A real keeper as rank 0, with its coordinator and its commit, among ranks that are only a socket
// each. They answer a save's rounds as peers would, with one row of each tensor and a tiny file.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>

#include "agent/cards.h"
#include "keeper/keeper.h"
#include "ops/rounds/round_types.h"
#include "ops/save/save_rounds.h"
#include "readiness/arrival.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "store/posix/posix_store.h"

namespace shardkeep {

class SimulatedJob {
 public:
  SimulatedJob(const Path& directory, int ranks, int tensors)
      : ranks_(ranks),
        numbers_(tensors),
        keeper_(
            std::make_shared<PosixStore>(posix_file_system()),
            [&] { return Config{.checkpoint_dir = directory}; }, trainer()) {
    keeper_.track({"model"});
  }
  ~SimulatedJob() { keeper_.close("the simulation is over"); }
  SimulatedJob(const SimulatedJob&) = delete;
  SimulatedJob& operator=(const SimulatedJob&) = delete;

  // Returns the bytes that the other ranks sent and received for it, apart from heartbeats.
  std::uint64_t save(const Path& path) {
    traffic_ = 0;
    const std::uint64_t goal = finished_ + ranks_ - 1;
    keeper_.save({.path = path}).wait();
    while (finished_ < goal) std::this_thread::yield();
    return traffic_;
  }

 private:
  class Peer {
   public:
    Peer(SimulatedJob& job, const Address& address, int rank)
        : job_(job), rank_(rank), loop_(SocketLoop::connect(address, rank)) {
      loop_->abandon_unsent();
      loop_->start("simulated", {[this](int, const Message& message) { answer(message); },
                                 [loop = loop_.get()](double) {
                                   loop->send(0, {Heartbeat{0, "simulated", true}});
                                 },
                                 [](int, const Error& error) { throw Error(error); }});
    }

   private:
    enum class Round { kArrival, kRoles, kCachedPlan, kPlan, kCommit };

    void answer(const Message& message) {
      if (message.is<Welcome>()) loop_->send(0, message);
      if (!message.is<NewRequest, RoundDecision>()) return;
      job_.count(message);
      request_ = message.request;
      if (message.is<NewRequest>()) return report(Round::kArrival, Arrival());
      if (round_ == Round::kArrival) {
        const Summary summary{
            {"model", SK_KIND_MODEL, "dtensor", "full_shard"}, false, 0, digest(Object())};
        report(Round::kRoles, StateReport{{summary}});
      } else if (round_ == Round::kRoles) {
        staging_ = decode_payload<SaveSetup>(message.payload).destination.staging;
        report(Round::kCachedPlan, CopyReport{.plan = plans_.report({}, 0)});
      } else if (round_ == Round::kCachedPlan && !decode_payload<bool>(message.payload)) {
        report(Round::kPlan, plan());
      } else if (round_ != Round::kCommit) {
        plans_.agree(request_, {}, 0);
        report(Round::kCommit, WrittenFiles{write_file()});
      } else {
        ++job_.finished_;
      }
    }

    PlanReport plan() const {
      const Object model = job_.model_of(rank_);
      PlannedObject planned{&model, "full_shard"};
      for (const Tensor& one : model.tensors) planned.pieces.push_back({&one, one.views[0]});
      return report_plan({planned});
    }

    FileRecord write_file() const {
      FileRecord file{data_file_name(staging_.id, rank_, "data0"), 0, "xxh3:2d06800538d394c2"};
      posix_file_system().create(staging_.directory / file.name);
      return file;
    }

    void report(Round round, const auto& content) {
      round_ = round;
      const Message message{RoundReport{round == Round::kCommit}, request_,
                            encode_payload(content)};
      job_.count(message);
      loop_->send(0, message);
    }

    SimulatedJob& job_;
    const int rank_;
    std::uint64_t request_ = 0;
    Round round_ = Round::kArrival;
    FileSet staging_;
    PlanCache plans_;
    const std::unique_ptr<SocketLoop> loop_;
  };

  void count(const Message& message) {
    traffic_ += encode_head(message).size() + message.payload->size();
  }

  Object model_of(int rank) {
    Object model{"model", SK_KIND_MODEL, SK_OBJECT_SHARDED, "dtensor"};
    for (std::size_t i = 0; i < numbers_.size(); ++i) {
      const std::string name = fmt::format("model/layers.{}.attention.weight", i);
      model.tensors.push_back({.info = make_tensor_info(name, "F32", {ranks_, 1}, SK_ERROR_CALL),
                               .spread = SK_SPREAD_SHARDED,
                               .views = {View::packed(reinterpret_cast<std::byte*>(&numbers_[i]),
                                                      {{rank, 0}, {1, 1}}, sizeof(float))}});
    }
    return model;
  }

  // All ranks show rank 0's card, which has the coordinator's address after its length.
  void start_peers(const std::string& card, char* cards) {
    const std::string lead = decode_card(card).terms;
    const auto terms = lead.empty() ? Terms() : from_wire<Terms>(lead);
    for (int rank = 0; rank < ranks_; ++rank) {
      card.copy(cards + rank * card.size(), card.size());
      if (rank > 0 && !lead.empty())
        peers_.emplace_back(*this, Address{terms.endpoint, terms.token}, rank);
    }
  }

  Trainer trainer() {
    auto table = make_sized<sk_trainer>();
    table.ranks = ranks_;
    table.context = this;
    table.all_gather = [](void* self, const void* mine, std::uint64_t bytes, void* all) {
      static_cast<SimulatedJob*>(self)->start_peers({static_cast<const char*>(mine), bytes},
                                                    static_cast<char*>(all));
      return static_cast<sk_error*>(nullptr);
    };
    table.describe = [](void* self, const sk_query* query, sk_state* state, std::uint64_t*) {
      const Object model = static_cast<SimulatedJob*>(self)->model_of(0);
      state->objects.push_back((query->parts & SK_PART_STEADY) != 0 ? model : model.only({}));
      return static_cast<sk_error*>(nullptr);
    };
    table.log = [](void*, std::uint32_t, const char*) {};
    return Trainer(&table);
  }

  const int ranks_;
  std::vector<float> numbers_;
  std::atomic<std::uint64_t> traffic_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::deque<Peer> peers_;
  Keeper keeper_;
};

}  // namespace shardkeep
