// Merging plans by kinds of tensors, beside a count of each element.
#include "ops/plans/plan_merge.h"

#include <deque>

#include "reading/file_index.h"
#include "reading/shares.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class MergingPlans : public ::testing::Test {
 protected:
  struct Held {
    int tensor;
    int rank;
    Box box;
  };

  // A grid with random steps, whose cells go to ranks in turn or at random.
  std::vector<Held> random_cut(const Shape& shape) {
    std::vector<Box> cells{Box::whole(shape)};
    for (std::size_t d = 0; d < shape.size(); ++d) {
      const std::int64_t step = dice.roll(1, shape[d]);
      for (const Box& cell : std::exchange(cells, {})) {
        for (std::int64_t at = 0; at < shape[d]; at += step) {
          cells.push_back(cell);
          cells.back().offsets[d] = at;
          cells.back().sizes[d] = std::min(step, shape[d] - at);
        }
      }
    }
    const bool is_in_turn = dice.one_in(2);
    std::vector<Held> cut;
    cut.reserve(cells.size());
    for (const Box& cell : cells) {
      cut.push_back(
          {0, static_cast<int>(is_in_turn ? cut.size() % kRanks : dice.roll(0, kRanks - 1)), cell});
    }
    return cut;
  }

  // Most tensors are cut as an earlier one is.
  void make_random_plans() {
    shapes.clear();
    pieces.clear();
    std::vector<Held> cut;
    for (int tensor = 0; tensor < 8; ++tensor) {
      shapes.push_back(tensor == 0 || dice.one_in(3) ? dice.shape() : shapes.back());
      if (tensor == 0 || shapes[tensor] != shapes[tensor - 1] || dice.one_in(4))
        cut = random_cut(shapes.back());
      for (const Held& one : cut) pieces.push_back({tensor, one.rank, one.box});
    }
  }

  MergedPlans merge() const {
    std::vector<Object> objects(kRanks);
    std::vector<std::vector<PlannedObject>> plans(kRanks);
    std::deque<OwnPlan> own;
    std::vector<PlanOutline> outlines;
    for (int rank = 0; rank < kRanks; ++rank) {
      std::vector<Tensor>& tensors = objects[rank].tensors;
      for (const Shape& shape : shapes) {
        tensors.push_back({make_tensor_info(fmt::format("model/{}", tensors.size()), "U8", shape,
                                            SK_ERROR_CALL)});
      }
      PlannedObject& planned = plans[rank].emplace_back(PlannedObject{&objects[rank], "some"});
      for (const Held& one : pieces) {
        if (one.rank == rank) planned.pieces.push_back({&tensors[one.tensor], {.box = one.box}});
      }
      outlines.push_back(own.emplace_back(plans[rank], std::vector<std::string_view>(
                                                           planned.pieces.size(), "data0"))
                             .outline());
    }
    const Informants informants = choose_informants(outlines);
    EXPECT_THAT(informants.of_index.list(), ElementsAre(0));
    std::vector<PlanDetails> details(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) details[rank] = own[rank].details(informants, rank);
    return merge_plans(outlines, details);
  }

  static constexpr int kRanks = 5;
  Dice dice;
  std::vector<Shape> shapes;
  std::vector<Held> pieces;
};

TEST_F(MergingPlans, TheTilingsLeadToJustTheRanksThatHaveAPartOfABox) {
  for (int trial = 0; trial < trials(100); ++trial) {
    make_random_plans();
    const MergedPlans merged = merge();
    Manifest manifest{
        {.id = std::string(kIdDigits, 'a'), .sequence = 1, .ranks = kRanks}, {}, merged.index};
    manifest.tilings = merged.tilings;
    for (int rank = 0; rank < kRanks; ++rank)
      manifest.files.push_back({data_file_name(manifest.id, rank, "data0")});
    manifest = decode_manifest(encode_manifest(manifest));
    const FileIndex index(manifest);
    for (int tensor = 0; tensor < std::ssize(shapes); ++tensor) {
      for (const Held& wanted : random_cut(shapes[tensor])) {
        FileRecords expected;
        for (const Held& one : pieces) {
          if (one.tensor == tensor && intersect(one.box, wanted.box).volume() > 0)
            expected.insert(&manifest.files[one.rank]);
        }
        FileRecords found;
        index.find(manifest.index.tensors[tensor], wanted.box, found);
        ASSERT_EQ(found, expected) << "trial " << trial;
      }
    }
  }
}

TEST_F(MergingPlans, OnePieceTooFewOrTooManyIsFoundInWhicheverTensor) {
  for (int trial = 0; trial < trials(200); ++trial) {
    make_random_plans();
    const auto at = pieces.begin() + dice.roll(0, std::ssize(pieces) - 1);
    Held odd = *at;
    odd.rank = static_cast<int>(dice.roll(0, kRanks - 1));
    const bool is_gap = dice.one_in(2);
    is_gap ? pieces.erase(at) : pieces.insert(at, odd);
    ASSERT_THAT(message_of([&] { merge(); }),
                AllOf(HasSubstr(fmt::format("for model/{},", odd.tensor)),
                      HasSubstr(is_gap ? "gap" : "overlap")));
  }
}

TEST(Tilings, ThatLieOutsideTheirTensorsOrRanksAreDamage) {
  const std::vector tensors{make_tensor_info("a", "U8", {4}, SK_ERROR_CALL),
                            make_tensor_info("b", "U8", {5}, SK_ERROR_CALL)};
  const auto decode = [&](const char* positions, const char* run) {
    decode_tiling(
        Json::parse(fmt::format(R"({{"tensors":[{}],"runs":[["data0",{}]]}})", positions, run)),
        tensors, 2);
  };
  EXPECT_NO_THROW(decode("0", "1,[0],[2],2,0,-1"));
  for (const char* positions : {"", "2", "0,1"})
    EXPECT_THROW(decode(positions, "0,[0],[2]"), Error);
  for (const char* run : {"2,[0],[2]", "0,[3],[2]", "0,[0],[0]", "0,[0,0],[1,1]", "0,[0],[2],3,0,0",
                          "0,[0],[2],2,1,1", "0,[0],[2],2,0,2", "0,[0],[1],4,0,9223372036854775807",
                          "0,[0],[2],0,0,0"}) {
    EXPECT_THROW(decode("0", run), Error) << run;
  }
}

TEST(Shares, AreEvenThoughOneRankWroteAll) {
  std::vector<FileRecord> files;
  files.reserve(4);
  for (int part = 0; part < 4; ++part) {
    files.push_back(
        {data_file_name(std::string(kIdDigits, 'a'), 0, fmt::format("data{}", part)), 512 << 20});
  }
  EXPECT_THAT(deal_files(files, 2, 2), ElementsAre(0, 0, 1, 1));
}

}  // namespace
}  // namespace shardkeep
