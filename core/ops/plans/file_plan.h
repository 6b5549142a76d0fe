// Which of a rank's planned pieces go in which of its shared data files.
#pragma once

#include <optional>
#include <set>

#include "format/data_files.h"
#include "ops/plans/plans.h"

namespace shardkeep {

// It keeps the last, with the files' headers, since a job's plan seldom changes.
class FilePlan {
 public:
  // The tensors that are stored `elsewhere` get no file. `digest` is of those and the plan.
  std::vector<DataFile> lay_out(const std::vector<PlannedObject>& plan,
                                const std::set<std::string>& elsewhere, std::uint64_t digest);

  // After that: the file of each piece of the plan, in their order. Empty for one that has none.
  std::vector<std::string_view> parts() const;

 private:
  void plan_anew(const std::vector<PlannedObject>& plan, const std::set<std::string>& elsewhere);

  std::optional<std::uint64_t> digest_;
  std::size_t pieces_ = 0;
  std::vector<DataFile> files_;  // with no views, and with the plan's pieces as their sources
};

}  // namespace shardkeep
