#include "trainer/progress.h"

#include <utility>

#include "base/error.h"

namespace shardkeep {
namespace {

// The first few and the latest. A caller is at one of the first unless it is accumulating.
constexpr std::size_t kMarksKept = 4;

}  // namespace

std::int64_t Progress::step() const {
  return first_optimizer_.empty() ? step_without_optimizer_ : position_.steps.at(first_optimizer_);
}

Standing Progress::standing(const Position& point) const {
  if (position_.loads != point.loads) {
    return position_.loads < point.loads ? Standing::kBehind : Standing::kAhead;
  }
  bool behind = is_stepping();
  for (const auto& [optimizer, wanted] : point.steps) {
    const auto mine = position_.steps.find(optimizer);
    const std::int64_t made = mine != position_.steps.end() ? mine->second : wanted;
    if (made + static_cast<int>(stepping_.count(optimizer)) > wanted) return Standing::kAhead;
    behind = behind || made < wanted;
  }
  return behind ? Standing::kBehind : Standing::kLevel;
}

MarkPointer Progress::mark_for(std::int64_t index) const {
  if (latest_mark()->index <= index) return latest_mark();
  for (const MarkPointer& mark : marks_) {
    if (mark->index == index) return mark;
  }
  return nullptr;
}

Progress::Dropped Progress::track(const Names& optimizers, Mark&& mark) {
  for (const std::string& optimizer : optimizers) {
    position_.steps.emplace(optimizer, first_optimizer_.empty() ? step_without_optimizer_ : 0);
    if (first_optimizer_.empty()) first_optimizer_ = optimizer;
  }
  mark.baseline = latest_mark()->baseline;
  mark.index = latest_mark()->index;
  return {std::exchange(marks_.back(), std::make_shared<Mark>(std::move(mark)))};
}

void Progress::begin_step(const std::string& optimizer) {
  check_tracked(optimizer);
  stepping_.insert(optimizer);
  if (first_to_step_.empty()) first_to_step_ = optimizer;
}

Progress::Dropped Progress::end_step(const std::string& optimizer, Mark&& mark) {
  check_tracked(optimizer);
  if (stepping_.erase(optimizer) > 0) ++position_.steps[optimizer];
  return restart_marks(std::move(mark));
}

Progress::Dropped Progress::add_explicit_mark(Mark&& mark) {
  mark.baseline = latest_mark()->baseline;
  mark.index = latest_mark()->index + 1;
  mark.is_explicit = true;
  mark.counts = counts_since(mark.baseline, std::move(mark.counts));
  if (marks_.size() < kMarksKept) marks_.emplace_back();
  return {std::exchange(marks_.back(), std::make_shared<Mark>(std::move(mark)))};
}

Progress::Dropped Progress::loaded(const std::map<std::string, std::int64_t>& steps,
                                   std::int64_t step, Mark&& mark) {
  ++position_.loads;
  for (const auto& [optimizer, count] : steps) {
    position_.steps.at(optimizer) = count;
    stepping_.erase(optimizer);
  }
  step_without_optimizer_ = step;
  return restart_marks(std::move(mark));
}

Progress::Dropped Progress::restart_marks(Mark&& mark) {
  return std::exchange(marks_, {std::make_shared<Mark>(std::move(mark))});
}

void Progress::check_tracked(const std::string& optimizer) const {
  if (!position_.steps.contains(optimizer)) {
    throw Error(SK_ERROR_CALL, "'{}' is not a tracked optimizer; track it first", optimizer);
  }
}

}  // namespace shardkeep
