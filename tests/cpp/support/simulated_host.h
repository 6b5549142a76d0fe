// A host whose ranks have no threads, so that a machine can hold thousands. Its connection, its
// relay, and its ranks' plans and messages are the product's. Agent and Save are not, since they
// block a thread: `answer` follows the rounds of a save that all ranks call, and the real rank 0
// fails the save if it strays from them. The files are left sparse.
#pragma once

#include <atomic>
#include <deque>

#include "coordinator/host_relay.h"
#include "net/socket_loop.h"
#include "ops/plans/file_plan.h"
#include "ops/rounds/round_types.h"
#include "ops/save/save_rounds.h"
#include "readiness/arrival.h"
#include "support/large_model.h"

namespace shardkeep {

// What a rank works out by itself. A real job's do that all at once, so here it is done ahead.
class SimulatedPlan {
 public:
  SimulatedPlan(const LargeModel& model, int rank, bool writes_headers)
      : model_(model), rank_(rank) {
    with_own_plan([&](const OwnPlan& own, const std::vector<DataFile>& laid_out) {
      outline = own.outline();
      for (const DataFile& file : laid_out) {
        files.push_back(
            {.part = file.part, .header = writes_headers ? file.header : "", .bytes = file.bytes});
      }
    });
  }

  // For another rank with as many rows, which spares the simulation's own time.
  SimulatedPlan moved_to(int rank) const {
    SimulatedPlan moved = *this;
    moved.rank_ = rank;
    for (std::string& cut : moved.outline.cuts) {
      auto pieces = from_wire<std::vector<std::tuple<std::string, Shape, Shape>>>(cut);
      std::get<1>(pieces.at(0))[0] = model_.first_row_of(rank);
      cut = to_wire(pieces);
    }
    return moved;
  }

  PlanDetails details(const Informants& informants) const {
    PlanDetails details;
    if (!informants.of_groups.contains(rank_)) return details;
    with_own_plan(
        [&](const OwnPlan& own, const auto&) { details = own.details(informants, rank_); });
    return details;
  }

  PlanOutline outline;
  std::vector<DataFile> files;

 private:
  void with_own_plan(
      const std::function<void(const OwnPlan&, const std::vector<DataFile>&)>& use) const {
    const Object part = model_.part_of(rank_);
    std::vector<PlannedObject> plan{{&part, "full_shard"}};
    for (const Tensor& one : part.tensors) plan[0].pieces.push_back({&one, one.views[0]});
    FilePlan file_plan;
    const std::vector<DataFile> laid_out = file_plan.lay_out(plan, {}, 0);
    use(OwnPlan(plan, file_plan.parts()), laid_out);
  }

  LargeModel model_;
  int rank_;
};

class SimulatedHost {
 public:
  struct Tally {
    std::atomic<std::uint64_t> bytes = 0;  // to and from the coordinator, apart from heartbeats
    std::atomic<int> saves = 0;            // of single ranks
  };

  // There is a plan for each of its ranks, from the first on.
  SimulatedHost(const Address& address, int first, std::vector<SimulatedPlan> plans, Tally& tally,
                double heartbeat_seconds)
      : first_(first), tally_(tally), loop_(SocketLoop::connect(address, first)) {
    RankSet numbers;
    for (SimulatedPlan& plan : plans) {
      numbers.add(first + static_cast<int>(ranks_.size()));
      ranks_.push_back({std::move(plan)});
    }
    const auto send_down = [this](int rank, const Message& message) {
      inbox_.emplace_back(rank, message);
      return true;
    };
    if (ranks_.size() > 1)
      relay_.emplace(
          numbers, [this](auto sent) { send_up(sent); }, send_down);
    const auto on_message = [this, send_down](int, const Message& message) {
      count(message);
      relay_ ? relay_->receive_from_coordinator(message) : void(send_down(first_, message));
      for (const auto& [rank, own] : std::exchange(inbox_, {})) answer(rank, own);
    };
    const auto on_tick = [this, numbers](double elapsed) {
      for (const int rank : numbers.list())
        say(rank, {Heartbeat{0, "in a call of Shardkeep", true}});
      if (relay_) relay_->tick(elapsed);
      inbox_.clear();
    };
    loop_->abandon_unsent();
    loop_->set_tick_seconds(heartbeat_seconds);
    loop_->start("simulated",
                 {on_message, on_tick, [](int, const Error& error) { throw Error(error); }});
  }

 private:
  enum class Round { kArrival, kRoles, kCopy, kOutline, kDetails, kCommit };

  struct Rank {
    SimulatedPlan plan;
    Round round = Round::kArrival;
    PlanCache cache;
    FileSet staging;
  };

  void answer(int number, const Message& message) {
    if (message.is<Welcome>()) say(number, {Welcome()});
    if (!message.is<NewRequest, RoundDecision>()) return;
    Rank& rank = ranks_[number - first_];
    const auto report = [&](Round round, const auto& content) {
      rank.round = round;
      const auto counts = round == Round::kArrival ? std::optional(Counts()) : std::nullopt;
      say(number,
          {RoundReport{round == Round::kCommit, counts}, message.request, encode_payload(content)});
    };
    if (message.is<NewRequest>()) {
      report(Round::kArrival, Arrival{.has_called = true});
    } else if (rank.round == Round::kArrival) {
      static const std::uint64_t of_nothing = digest(Object());
      report(Round::kRoles, StateReport{{{{"model", SK_KIND_MODEL, "dtensor", "full_shard"},
                                          false,
                                          of_nothing,
                                          of_nothing}}});
    } else if (rank.round == Round::kRoles) {
      rank.staging = decode_payload<SaveSetup>(message.payload).destination.staging;
      report(Round::kCopy, CopyReport{.plan = rank.cache.report({}, 0)});
    } else if (rank.round == Round::kCopy && !decode_payload<bool>(message.payload)) {
      report(Round::kOutline, rank.plan.outline);
    } else if (rank.round == Round::kOutline) {
      report(Round::kDetails, rank.plan.details(decode_payload<Informants>(message.payload)));
    } else if (rank.round != Round::kCommit) {
      rank.cache.agree(message.request, {}, 0, false);
      report(Round::kCommit, write_files(number, rank));
    } else {
      ++tally_.saves;
    }
  }

  // Their checksums are made up.
  static WrittenFiles write_files(int number, const Rank& rank) {
    WrittenFiles written;
    for (const DataFile& file : rank.plan.files) {
      written.push_back({data_file_name(rank.staging.id, number, file.part), file.bytes,
                         "xxh3:0123456789abcdef"});
      const Path path = rank.staging.directory / written.back().name;
      posix_file_system().create(path)->write(0, file.header.data(), file.header.size());
      std::filesystem::resize_file(path, file.bytes);
    }
    return written;
  }

  void say(int rank, const Message& message) {
    relay_ ? relay_->receive_from_rank(rank, message) : send_up(std::span(&message, 1));
  }

  void send_up(std::span<const Message> messages) {
    for (const Message& message : messages) count(message);
    loop_->send(0, messages);
  }

  void count(const Message& message) {
    if (message.request != 0) tally_.bytes += encode_head(message).size() + message.bytes().size();
  }

  const int first_;
  Tally& tally_;
  std::vector<Rank> ranks_;
  std::optional<HostRelay> relay_;
  std::vector<std::pair<int, Message>> inbox_;
  const std::unique_ptr<SocketLoop> loop_;  // last, so that its thread stops first
};

}  // namespace shardkeep
