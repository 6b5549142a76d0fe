// An export that replaces another: a reader finds one of them whole, and never a mixture.
#include "export/export.h"

#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

struct SampleExport {
  std::int64_t first_number;
  std::uint64_t max_file_bytes;
  const char* config = "{}";
};

constexpr std::uint64_t kOneFile = 1000;
constexpr std::uint64_t kTwoFiles = 100;
constexpr const char* kExported = "/out";

void write_export(FileSystem& files, const SampleExport& sample) {
  Index index;
  for (const char* name : {"model/a", "model/b"}) {
    index.tensors.push_back(make_tensor_info(name, "I64", {2, 4}, SK_ERROR_CALL));
  }
  ExportPlan plan = plan_export(index, "model");
  plan[0].configs[kModelConfig] = sample.config;
  Export output(files, kExported, plan, sample.max_file_bytes);
  std::vector<std::int64_t> numbers = counting(sample.first_number, 8);
  const View whole = view_of(numbers, Box::whole({2, 4}));
  output.put("model/a", whole);
  output.put("model/b", whole.part({{0, 0}, {2, 2}}));
  output.put("model/b", whole.part({{0, 2}, {2, 2}}));
  output.publish();
}

// What a reader gets from the single file or the index: the config and the numbers.
std::optional<std::string> load_export(FileSystem& files, const std::string& start) {
  const Path folder = kExported;
  if (!files.status(folder / start)) return std::nullopt;
  std::string loaded = read_whole_file(files, folder / kModelConfig, 1000);
  for (const char* key : {"a", "b"}) {
    std::string name = start;
    if (is_index_name(start)) {
      name = Json::parse(read_whole_file(files, folder / start, 1000))["weight_map"][key];
    }
    const auto file = files.open(folder / name);
    for (const StoredPiece& piece : read_header(*file).pieces) {
      std::vector<std::int64_t> numbers(8);
      file->read(piece.offset, numbers.data(), 64);
      if (piece.name == key) loaded += fmt::format(" {}", fmt::join(numbers, ","));
    }
  }
  return loaded;
}

// transformers starts from the first, and diffusers from the second.
std::set<std::string> load_both_ways(FileSystem& files) {
  std::set<std::string> found;
  for (const std::string& start : {single_file_name("model"), index_file_name("model")}) {
    if (const auto loaded = load_export(files, start)) found.insert(*loaded);
  }
  return found;
}

std::string content_of(const SampleExport& sample) {
  return fmt::format("{0} {1} {1}", sample.config,
                     fmt::format("{}", fmt::join(counting(sample.first_number, 8), ",")));
}

class ReplacingAnExport
    : public testing::TestWithParam<std::tuple<std::uint64_t, std::uint64_t, const char*, bool>> {
 protected:
  ReplacingAnExport() {
    SimulatedDisk disk;
    write_export(disk, earlier);
    write_whole_file(disk, Path(kExported) / "notes", "mine");
    start = disk.image().all_synced();
  }

  void expect_one_whole(const DiskImage& image, bool may_be_absent) const {
    SimulatedDisk disk(image);
    const std::set<std::string> found = load_both_ways(disk);
    EXPECT_THAT(found, testing::IsSubsetOf({content_of(earlier), content_of(later)}));
    EXPECT_TRUE(may_be_absent || !found.empty());
  }

  const SampleExport earlier{0, std::get<0>(GetParam())};
  const SampleExport later{10, std::get<1>(GetParam()), std::get<2>(GetParam())};
  const DiskFaults disk_kind{.has_links = std::get<3>(GetParam())};
  DiskImage start;
};

TEST_P(ReplacingAnExport, LeavesNoEarlierFileAndNoMixtureAtAnyLossOfPower) {
  const bool has_gap = later.config != std::string_view(earlier.config) || !disk_kind.has_links;
  SimulatedDisk disk(start, disk_kind);
  std::mt19937_64 random(1);
  disk.on_change = [&](const DiskImage& image) {
    expect_one_whole(image, has_gap);
    if (!kSanitizer.empty()) return;
    for (const DiskImage& left : image.after_power_loss(1, random)) expect_one_whole(left, has_gap);
  };
  write_export(disk, later);
  EXPECT_THAT(load_both_ways(disk), ElementsAre(content_of(later)));
  EXPECT_EQ(disk.list(kExported).size(), later.max_file_bytes == kOneFile ? 3 : 5);
}

TEST_P(ReplacingAnExport, LeavesOneWholeIfAnyOperationFails) {
  SimulatedDisk undisturbed(start, disk_kind);
  write_export(undisturbed, later);
  for (int n = 0; n < std::ssize(undisturbed.operations()); n += kSanitizer.empty() ? 1 : 29) {
    DiskFaults faults = disk_kind;
    faults.failing_operation = n;
    SimulatedDisk disk(start, faults);
    SCOPED_TRACE(message_of([&] { write_export(disk, later); }));
    expect_one_whole(disk.image(), false);
  }
}

INSTANTIATE_TEST_SUITE_P(, ReplacingAnExport,
                         testing::Combine(testing::Values(kOneFile, kTwoFiles),
                                          testing::Values(kOneFile, kTwoFiles),
                                          testing::Values("{}", "[]"), testing::Bool()));

}  // namespace
}  // namespace shardkeep
