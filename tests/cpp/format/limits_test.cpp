// Input that is past the limits in docs/reference/format.md, or made to be slow within them.
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <fstream>

#include "state/coverage.h"
#include "support/sample_checkpoint.h"
#include "support/support.h"

namespace shardkeep {
namespace {

std::string repeated(std::string_view text, std::size_t times) {
  std::string all(text);
  all.reserve(text.size() * times);
  while (all.size() < text.size() * times) all.append(all, 0, text.size() * times - all.size());
  return all;
}

class Limits : public InDirectory {
 protected:
  void SetUp() override {
    if (!kSanitizer.empty()) GTEST_SKIP() << "a sanitizer cannot live under RLIMIT_AS";
  }

  // In a child that may take only so much more memory, and only seconds where a quadratic reader
  // would take hours.
  static void expect_refusal(const std::string& reason, rlim_t mib,
                             const std::function<void()>& action) {
    const auto child = [&] {
      rlim_t pages = 0;
      std::ifstream("/proc/self/statm") >> pages;
      const rlim_t bytes = pages * ::getpagesize() + (mib << 20);
      const rlimit memory{bytes, bytes};
      const rlimit seconds{60, 60};
      if (::setrlimit(RLIMIT_AS, &memory) != 0 || ::setrlimit(RLIMIT_CPU, &seconds) != 0)
        ::_exit(2);
      const std::clock_t start = std::clock();
      const std::string message = message_of(action);
      fmt::print(stderr, "{:.500}", message);
      fmt::print("{:.2f} s of CPU within {} MiB: {:.100}\n",
                 static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC, mib, message);
      std::fflush(stdout);
      ::_exit(0);
    };
    EXPECT_EXIT(child(), testing::ExitedWithCode(0), HasSubstr(reason));
  }

  void expect_manifest_refusal(const std::string& reason, rlim_t mib, const std::string& members) {
    files.remove(root / kManifestName);
    write_tree(files, root, {{kManifestName, resealed("\n*", "*", members)}});
    expect_refusal(reason, mib, [&] { read_manifest(files, root); });
  }

  void expect_header_refusal(const std::string& reason, rlim_t mib, const std::string& json) {
    const std::uint64_t length = json.size();
    files.remove(root / "f");
    write_tree(files, root,
               {{"f", std::string(reinterpret_cast<const char*>(&length), sizeof length) + json}});
    expect_refusal(reason, mib, [&] { read_header(*files.open(root / "f")); });
  }

  static std::string million_keys() {
    std::string members;
    for (int key = 0; key < 1'000'000; ++key) members += '"' + std::to_string(key) + "\":0,";
    return members + "\"last\":0}";
  }
};

TEST_F(Limits, AManifestIsNotHeldInMemoryIfItIsTooLongOrItsChecksumIsWrong) {
  write_tree(files, root, {{kManifestName, ""}});
  std::filesystem::resize_file(root / kManifestName, kMaxManifestBytes + 1);
  expect_refusal("the limit is", 8, [&] { read_manifest(files, root); });
  std::filesystem::resize_file(root / kManifestName, is_soak() ? kMaxManifestBytes : 128 << 20);
  expect_refusal("altered", 32, [&] { read_manifest(files, root); });
}

TEST_F(Limits, TooManyValuesAreRefusedBeforeAnyIsBuilt) {
  const std::string zeros = "\"a\":[" + repeated("0,", 49'999'990);
  expect_manifest_refusal("more than 16777216 values", 128, zeros);
  expect_header_refusal("more than 16777216 values", 128, '{' + zeros);
}

TEST_F(Limits, TextThatEndsEarlyOrNestsTooDeeplyIsRefusedBeforeAnyValueIsBuilt) {
  expect_manifest_refusal("ends early", 64, "\"a\":[" + repeated("0,", 15'000'000));
  expect_manifest_refusal("nested more than 256", 32, "\"a\":" + repeated("[", 10'000'000));
  expect_header_refusal("nested more than 256", 32, repeated("{\"a\":", 2'000'000));
}

TEST_F(Limits, AHeadersClaimedLengthIsNotAllocated) {
  const std::uint64_t length = 100'000'001;
  write_tree(files, root, {{"f", {reinterpret_cast<const char*>(&length), sizeof length}}});
  std::filesystem::resize_file(root / "f", 2 * length);
  expect_refusal("claims 100000001 bytes", 8, [&] { read_header(*files.open(root / "f")); });
}

TEST_F(Limits, AMillionKeysTakeNoQuadraticTime) {
  const std::string members = million_keys();
  expect_manifest_refusal("'format' not found", 192, members);
  expect_header_refusal("malformed", 256, '{' + members);
}

TEST_F(Limits, TheCostliestValuesWithinTheLimitsFitIn2GiB) {
  const std::size_t part = is_soak() ? 1 : 32;
  for (const auto& [value, count] : {std::pair("\"\",", 1), std::pair("{\"\":0},", 2)}) {
    const std::string members =
        "\"a\":[" + repeated(value, (kMaxJsonValues / count - 10) / part) + "0]}";
    expect_manifest_refusal("'format' not found", 2048 / part, members);
    expect_header_refusal("malformed", 2048 / part, '{' + members);
  }
}

TEST_F(Limits, ManyBoxesTakeNoQuadraticTime) {
  const std::int64_t side = is_soak() ? kMaxListedFiles / 2 : 100'000;
  std::vector<OwnedBox> boxes;
  for (std::int64_t i = 0; i < side; ++i) {
    boxes.push_back({{{i, 0}, {1, side}}, ""});
    boxes.push_back({{{side, std::min(i, side - 2)}, {side, 1}}, ""});
  }
  expect_refusal("overlap or leave a gap", 512, [&] {
    const auto fault = find_coverage_fault({2 * side, side}, 2 * side * side, std::move(boxes));
    throw Error(SK_ERROR_DAMAGED, "{}", fault.value_or("none"));
  });
}

TEST_F(Limits, AMessagesClaimedLengthIsNotAllocated) {
  const std::string claim = to_wire(std::uint64_t{1} << 40) + "short";
  expect_refusal("not those of a message", 8, [&] { from_wire<std::string>(claim); });
  expect_refusal("not those of a message", 8, [&] { from_wire<Names>(claim); });
}

TEST(JsonIntegers, AreReadExactlyOrNotAtAll) {
  enum class Small : std::uint8_t { kLast = 255 };
  const auto read = [](const Json& value) { return parse_json(value.dump(), SK_ERROR_DAMAGED); };
  EXPECT_EQ(read(INT64_MIN).get<std::int64_t>(), INT64_MIN);
  EXPECT_EQ(read(UINT64_MAX).get<std::uint64_t>(), UINT64_MAX);
  EXPECT_EQ(read(255).get<Small>(), Small::kLast);
  for (const Json& bad : {Json(4e38), Json(0.5), Json(UINT64_MAX), Json(true), Json("1")}) {
    EXPECT_THROW(read(bad).get<std::int64_t>(), Json::exception) << bad;
    EXPECT_THROW(read(bad).get<Small>(), Json::exception) << bad;
    EXPECT_THROW(read(Json::array({bad})).get<std::vector<int>>(), Json::exception) << bad;
    EXPECT_THROW((read({{"a", bad}}).get<std::map<std::string, int>>()), Json::exception) << bad;
  }
  EXPECT_THROW(read(-1).get<std::size_t>(), Json::exception);
  EXPECT_THROW(read(256).get<Small>(), Json::exception);
}

}  // namespace
}  // namespace shardkeep
