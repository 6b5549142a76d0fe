#include "training/step_finder.h"

#include "support/support.h"

namespace shardkeep {
namespace {

TEST(StepFinder, AStepEndsWithTheLastOptimizerThatIsExpected) {
  StepFinder steps(4);  // the last parameter has no optimizer
  steps.expect({0, 1, 2});
  for (int step = 0; step < 2; ++step) {
    steps.note_gradients();
    EXPECT_EQ(steps.note_stepped({0, 1}), 0);
    EXPECT_TRUE(steps.is_within_step());
    EXPECT_EQ(steps.note_stepped({2}), 1);
  }
}

TEST(StepFinder, AnOptimizerAroundAnotherMakesNoSecondStep) {
  StepFinder steps(1);
  steps.note_gradients();
  EXPECT_EQ(steps.note_stepped({0}), 1);
  EXPECT_EQ(steps.note_stepped({0}), 0);
}

TEST(StepFinder, ItLearnsOfOptimizersThatComeAndGoAndLosesNoStep) {
  StepFinder steps(2);
  std::vector<int> ended;
  for (const bool has_second : {true, true, false, false, false}) {
    steps.note_gradients();
    ended.push_back(steps.note_stepped({0}));
    if (has_second) ended.push_back(steps.note_stepped({1}));
  }
  EXPECT_EQ(ended, (std::vector{1, 0, 0, 1, 0, 2, 1}));
}

}  // namespace
}  // namespace shardkeep
