// Checks of the plans for saves and loads.
#include "cli/conformance/arrangements.h"
#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {
namespace {

using Shapes = std::vector<Shape>;

Shapes even_shapes(std::int64_t ranks) {
  return {{2 * ranks, ranks}, {3 * ranks}, {ranks, 2, 2 * ranks}};
}

Shapes uneven_shapes(std::int64_t ranks) {
  const std::int64_t odd = ranks * ranks + 1;
  return {{odd, odd + ranks}, {odd + 2 * ranks}, {odd, 1, odd}};
}

Shapes shapes_that_leave_ranks_empty(std::int64_t /*ranks*/) {
  return {{1, 1}, {2}, {}, {0, 3}, {3, 0}, {1, 5}};
}

// Even shards decide. A plugin cannot refuse other sizes, since a user does not choose them.
Refusal find_refusal(const Candidate& candidate, const Arrangement& arrangement, int ranks) {
  ArrangedObject even;
  if (Refusal refusal = arrange(candidate, arrangement, even_shapes(ranks), ranks, even)) {
    return refusal;
  }
  Refusal refusal = refusal_of_all(ranks, [&](int rank) {
    even.strategies[rank]->plan_save(offered_to_save(even.holdings[rank].object(), rank, ranks, 0));
  });
  if (refusal && arrangement.cut == Cut::kByThePlugin) {
    fail_check("it refuses to save its own layout: {}", refusal->what());
  }
  return refusal;
}

ArrangedObject arrange_accepted(const Candidate& candidate, const Arrangement& arrangement,
                                const Shapes& shapes, int ranks) {
  ArrangedObject arranged;
  if (const Refusal refusal = arrange(candidate, arrangement, shapes, ranks, arranged)) {
    fail_check("it refuses these sizes, though not even ones: {}", refusal->what());
  }
  return arranged;
}

Verdict for_each_accepted(const Candidate& candidate,
                          const std::function<void(const Arrangement&, int ranks)>& check) {
  Tally tally;
  for (const Arrangement& arrangement : arrangements_for(candidate)) {
    for (const int ranks : candidate.subject.rank_counts) {
      const Activity activity(arrangement.describe() + " on " + count_ranks(ranks));
      if (tally.add(find_refusal(candidate, arrangement, ranks))) check(arrangement, ranks);
    }
  }
  return tally.verdict();
}

// Gives the ranks their parts of tensors whose bytes tell their places, and returns those tensors.
WholeTensors fill_with_pattern(ArrangedObject& arranged) {
  constexpr int kPrime = 251;
  WholeTensors pattern;
  int position = 0;
  for (const Tensor& tensor : arranged.holdings.front().object().tensors) {
    Bytes& bytes = pattern[tensor.info.name] = Bytes(tensor.info.bytes());
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(1 + position++ % kPrime);
  }
  for (Holding& holding : arranged.holdings) holding.fill(pattern);
  return pattern;
}

void load_and_compare(ArrangedObject& arranged, WholeTensors& saved, WholeTensors& expected) {
  for (std::size_t rank = 0; rank < arranged.holdings.size(); ++rank) {
    const Activity activity(fmt::format("rank {}", rank));
    load(*arranged.strategies[rank], arranged.holdings[rank], saved);
    if (const auto name = arranged.holdings[rank].find_difference(expected)) {
      fail_check("{} is not what was saved", *name);
    }
  }
}

Verdict check_plans_cover(const Candidate& candidate, Shapes (*shapes_for)(std::int64_t)) {
  return for_each_accepted(candidate, [&](const Arrangement& arrangement, int ranks) {
    const ArrangedObject arranged =
        arrange_accepted(candidate, arrangement, shapes_for(ranks), ranks);
    for (int first_caller = 0; first_caller < ranks; ++first_caller) {
      save(arranged.strategies, arranged.holdings, first_caller);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const Activity activity(fmt::format("in a load, rank {}", rank));
      arranged.strategies[rank]->plan_load(arranged.holdings[rank].object());
    }
  });
}

// Each rank's plans for a save and a load, in a form that can be compared and shown.
std::vector<Names> show_plans(const ArrangedObject& arranged) {
  std::vector<Names> plans;
  const auto ranks = static_cast<int>(arranged.holdings.size());
  for (int rank = 0; rank < ranks; ++rank) {
    Names& shown = plans.emplace_back();
    const auto show = [&](const char* verb, const std::vector<HeldPiece>& pieces) {
      for (const auto& [tensor, view] : pieces) {
        shown.push_back(fmt::format("{} {} at {} of {}", verb, show_shape(view.box.sizes),
                                    show_shape(view.box.offsets), tensor->info.name));
      }
    };
    const Object& object = arranged.holdings[rank].object();
    show("save", arranged.strategies[rank]->plan_save(offered_to_save(object, rank, ranks, 0)));
    show("load", arranged.strategies[rank]->plan_load(object));
    shown.emplace_back("stop");
  }
  return plans;
}

void compare_plans(const std::vector<Names>& first, const std::vector<Names>& second,
                   const char* when) {
  for (std::size_t rank = 0; rank < first.size(); ++rank) {
    const auto [before, after] = std::mismatch(first[rank].begin(), first[rank].end(),
                                               second[rank].begin(), second[rank].end());
    if (before == first[rank].end()) continue;
    fail_check("the same holdings gave rank {} another plan {}: first to {}, then to {}", rank,
               when, *before, *after);
  }
}

}  // namespace

Verdict check_coverage(const Candidate& candidate) {
  return check_plans_cover(candidate, even_shapes);
}

Verdict check_uneven_shards(const Candidate& candidate) {
  return check_plans_cover(candidate, uneven_shapes);
}

Verdict check_empty_shards(const Candidate& candidate) {
  return check_plans_cover(candidate, shapes_that_leave_ranks_empty);
}

Verdict check_determinism(const Candidate& candidate) {
  return for_each_accepted(candidate, [&](const Arrangement& arrangement, int ranks) {
    const Shapes shapes = uneven_shapes(ranks);
    const ArrangedObject arranged = arrange_accepted(candidate, arrangement, shapes, ranks);
    const std::vector<Names> first = show_plans(arranged);
    compare_plans(first, show_plans(arranged), "when asked again");
    compare_plans(first, show_plans(arrange_accepted(candidate, arrangement, shapes, ranks)),
                  "in a new instance");
  });
}

Verdict check_reshard(const Candidate& candidate) {
  const Shapes shapes{{7, 5}, {11}, {2, 3, 5}, {1}};
  return for_each_accepted(candidate, [&](const Arrangement& arrangement, int ranks) {
    ArrangedObject savers = arrange_accepted(candidate, arrangement, shapes, ranks);
    WholeTensors pattern = fill_with_pattern(savers);
    WholeTensors saved = save(savers.strategies, savers.holdings, 0);
    for (const int other_ranks : candidate.subject.rank_counts) {
      const Activity activity("then on " + count_ranks(other_ranks));
      if (find_refusal(candidate, arrangement, other_ranks)) continue;
      ArrangedObject loaders = arrange_accepted(candidate, arrangement, shapes, other_ranks);
      load_and_compare(loaders, saved, pattern);
    }
  });
}

}  // namespace shardkeep::conformance
