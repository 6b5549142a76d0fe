// One rank's part in a gather or an export, after all ranks have arrived.
#pragma once

#include <map>
#include <optional>

#include "export/export.h"
#include "ops/job/job.h"
#include "ops/rounds/rounds.h"

namespace shardkeep {

// Sharded tensors come from their holders, in rounds of bounded size. All else is the receiving
// rank's own view. Destroying it removes an export that was not published.
class Gather {
 public:
  Gather(Job& job, Rounds& rounds) : job_(job), rounds_(rounds) {}

  void run();

 private:
  void open_sink(const Object& mine, const Index& sharded);
  void open_export(const Index& index);
  void put_own(const std::vector<HeldPiece>& pieces);
  void put(const std::string& name, const View& piece);
  void exchange(const std::vector<HeldPiece>& pieces);
  void receive(const Message& data);

  Job& job_;
  Rounds& rounds_;
  std::vector<int> other_receivers_;
  bool receiving_ = false;
  WorkDone received_;

  std::map<std::string, std::int64_t> element_bytes_;
  std::optional<Export> export_;
  std::map<std::string, std::vector<View>> destinations_;
};

}  // namespace shardkeep
