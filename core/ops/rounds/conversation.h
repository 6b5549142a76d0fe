// A request as a series of rounds: every rank reports, rank 0 decides, and all hear the decision.
// This lets a save or a load read as straight-line code that all ranks run.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "agent/agent.h"
#include "ops/rounds/file_server.h"

namespace shardkeep {

// For one thread. Every wait throws once the request has failed on any rank.
class Conversation {
 public:
  // Runs on rank 0, with the reports in the order of the ranks. An Error fails the request.
  using Judge = std::function<Json(const std::vector<Json>& reports)>;

  // An `interruptible` one runs on the trainer's thread.
  Conversation(Agent& agent, RequestPointer request, bool interruptible = false);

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
  void await_attachments(const std::string& path, const std::string& draft);

  // What this rank gives of the objects: a caller what it brought, a peer its mark's moving state
  // and all that only changes in a step.
  Description own_state(const Names& objects);
  // Once that is copied: this rank's report for `check_changes`.
  Json report_changes(const State& copied) const;

  // For the trainer's thread, before it writes to memory that the trainer has just described.
  void wait_for_devices_with(const State& destinations);

  // With no judge, a round is a barrier.
  Json decide(const Json& report = {}, const Judge& judge = nullptr);
  // The last round. From its report on, only rank 0 can fail the request.
  Json conclude(const Json& report = {}, const Judge& judge = nullptr);
  // After that has thrown: whether this rank had made its report, and rank 0 may still go on.
  bool lacks_last_decision() const;
  // Then waits a few seconds for it, unless rank 0 is lost.
  std::optional<Json> await_last_decision();
  bool has_lost_rank_0() const { return agent_.has_lost_coordinator(); }

  // What is sent before a report reaches its ranks before the decision.
  void send_data(const std::vector<int>& to, Json pieces, std::string bytes);
  std::vector<Message> take_data();

  // For ranks that cannot see a directory. Neither uses this conversation afterwards.
  std::unique_ptr<FileSystem> files_of(int holder) const;
  std::unique_ptr<FileServer> serve_files(FileSystem& files, Path writable, Path readable) const;

  // Waits for the saves that are before this one in line.
  void wait_in_line();
  // Waits until no other request for which `matters` holds is unfinished.
  void wait_for_others(const std::function<bool(const Request&)>& matters);

  // Throws if the request has failed. Call it now and then during long work.
  void check();

  // Sets one of the request's flags.
  void set(bool Request::*flag);
  void set_path(const std::string& path);
  void set_written_percent(int percent);
  SaveReport stop_stopwatch(std::uint64_t bytes);
  // Lets the trainer go on: the call, the mark and the rank's tensors are not used again.
  void release();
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
  Message receive(MessageType type);
  Json round(const Json& report, Json fields, const Judge& judge);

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
