// A request as a series of rounds: every rank reports, rank 0 decides, and all hear the decision.
// This lets a save or a load read as straight-line code that all ranks run.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "agent/agent.h"
#include "ops/plans/plans.h"
#include "ops/rounds/file_server.h"
#include "ops/rounds/round_types.h"

namespace shardkeep {

// For one thread. Every wait throws once the request has failed on any rank.
class Rounds {
 public:
  // An `interruptible` one runs on the trainer's thread.
  Rounds(Agent& agent, RequestPointer request, bool interruptible = false);

  std::uint64_t id() const { return request_->id; }
  const Spec& spec() const { return request_->spec; }
  const Trainer& trainer() const { return agent_.trainer(); }
  int rank() const { return trainer().rank(); }
  int ranks() const { return trainer().ranks(); }

  // The first round: waits until every rank has passed the save point.
  void arrive();
  // These are known after `arrive`. The call is null on a rank that is only a peer.
  const std::vector<int>& callers() const { return callers_; }
  const Call* call() const { return call_.get(); }
  const Mark& mark() const { return *mark_; }
  Metrics metrics() const;

  // Lets the callers' trainers write in the draft, and waits until all have. The call is then a new
  // one.
  void await_attachments(const std::string& path, const std::string& draft, bool takes_orders);

  // What this rank gives of the objects: a caller what it brought, a peer its mark's moving state
  // and all that only changes in a step. Only once.
  Description own_state(const Names& objects);
  // Once that is copied: this rank's report for `check_changes`.
  Changes report_changes(const State& copied) const;

  // For the trainer's thread, before it writes to memory that the trainer has just described.
  void wait_for_devices_with(const State& destinations);

  // A round. `judge` runs on rank 0 with all reports, in the order of the ranks, and every rank
  // gets what it returns. An Error in it fails the request. With no judge, a round is a barrier.
  template <typename Report = Nothing, typename Judge = NoJudge>
  auto decide(const Report& report = {}, const Judge& judge = {}) {
    return round({}, report, judge);
  }
  // The last round. From its report on, only rank 0 can fail the request.
  template <typename Report = Nothing, typename Judge = NoJudge>
  auto conclude(const Report& report = {}, const Judge& judge = {}) {
    return round({.is_last = true}, report, judge);
  }
  // After that has thrown: whether this rank had made its report, and rank 0 may still go on.
  bool lacks_last_decision() const;
  // Then waits a few seconds for it, unless rank 0 is lost. Null if it has not come.
  Payload await_last_decision();
  bool has_lost_rank_0() const { return agent_.has_lost_coordinator(); }

  // What is sent before a report reaches its ranks before the decision.
  void send_pieces(TensorPieces pieces, std::string bytes);
  std::vector<Message> take_pieces();

  // For ranks that cannot see a directory. Neither uses this object afterwards.
  std::unique_ptr<Files> files_of(int holder) const;
  std::unique_ptr<FileServer> serve_files(Files& files, std::vector<Path> writable,
                                          Path readable) const;

  // Waits for the saves that are before this one in line, but for so many that are committed
  // locally.
  void wait_in_line(std::int64_t most_draining = 0);
  // Whether this rank's script is over, though it still serves the calls of others.
  bool is_closing() const;
  // Lets the next save begin.
  void note_committed_locally();
  // Waits for all saves before this one, or if it `may_be_skipped`, for a later local commit.
  // Returns whether there has been one.
  bool wait_to_drain(bool may_be_skipped);
  void note_skipped();
  // Waits until no other request for which `matters` holds is unfinished.
  void wait_for_others(const std::function<bool(const Request&)>& matters);

  // Throws if the request has failed. Call it now and then during long work.
  void check();

  void advance(void (Request::*transition)());
  void set_path(const std::string& path);
  void report_work(WorkDone work, std::optional<WorkDone> copying = std::nullopt);
  SaveReport stop_stopwatch(std::uint64_t bytes);
  // Lets the trainer go on: the call, the mark and the rank's tensors are not used again.
  void release();
  // Likewise after a failure.
  void abandon();
  // Fails the request on every rank with this rank's error, unless it has failed already. Returns
  // the failure that counts.
  Error fail(const Error& error);
  // For a save of which "was not saved" may be untrue: this is what it ends in.
  void qualify_outcome(const Error& error);
  // For an error that is no single rank's doing.
  [[noreturn]] void fail_for_all(const Error& error);
  void finish(const std::optional<Error>& outcome);

 private:
  void wait_until_ready();
  Description describe_as_peer(const Names& objects);
  void wait(const std::function<bool(const Board&)>& condition);
  Message receive(Request::IsWanted is_wanted);
  bool is_behind(const Request& other) const;
  void drop_state();

  template <typename Report, typename Judge>
  auto round(RoundReport head, const Report& report, const Judge& judge) {
    const Payload decision =
        exchange(std::move(head), encode_payload(report), [&](const auto& all) {
          return encode_payload(run_judge(judge, decode_reports<Report>(all)));
        });
    return decode_payload<DecisionOf<Judge, Report>>(decision);
  }
  Payload exchange(RoundReport head, Payload report,
                   const std::function<Payload(const AllReports&)>& judge);

  Agent& agent_;
  const RequestPointer request_;
  const bool interruptible_;
  bool has_a_say_ = true;  // this rank's failure would still end the request
  std::vector<int> callers_;
  Counts floor_;  // the collectives since the baseline that every rank has entered
  std::shared_ptr<Call> call_;
  MarkPointer mark_;
  Samples served_;
};

}  // namespace shardkeep
