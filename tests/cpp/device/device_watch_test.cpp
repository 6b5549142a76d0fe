// Waits on a device that does not answer, and what they leave behind.
#include <fstream>
#include <future>

#include "snapshot/writer.h"
#include "support/late_gpus.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class OnAStalledGpu : public InDirectory {
 protected:
  static constexpr std::size_t kSize = 4096;
  static constexpr double kShortPatience = 0.05;

  std::byte* filled_with(char letter, std::size_t bytes = kSize) {
    std::byte* address = gpus.allocate(bytes);
    std::memset(gpus.reach(address), letter, bytes);
    return address;
  }

  std::string failure_of(const std::function<void()>& action) {
    gpus.own_stream(0).is_stalled = true;
    DeviceWatch watch(kShortPatience);
    const DeviceWatch::Scope scope(watch, nullptr);
    std::string message = message_of(action);
    gpus.own_stream(0).is_stalled = false;
    return message;
  }

  // Returns what is in the file.
  std::string write_snapshot(const std::string& header, std::byte* data, std::int64_t bytes) {
    View view = View::packed(data, Box::whole({bytes}), 1);
    view.device = &device;
    std::vector<DataFile> files_to_write(1);
    files_to_write[0].header = header;
    files_to_write[0].views = {view};
    files_to_write[0].bytes = header.size() + bytes;
    Writer writer(pool, files_to_write, {files, 0, {root, std::to_string(++snapshots)}});
    writer.copy([] {});
    std::ifstream file(root / writer.finish([] {}).at(0).name);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  void SetUp() override { pool.pin(device, 0); }
  void TearDown() override { gpus.hurry(gpus.own_stream(0)); }

  LateGpus gpus{1};
  Device& device = *Device::find(gpus.number(0));
  const std::string on_gpu = fmt::format("on GPU {} ", device.number() - 1);
  Pool pool{2 * kBlockBytes};
  int snapshots = 0;
  std::array<std::byte, kSize> host{};
};

TEST_F(OnAStalledGpu, AWaitEndsAndSaysWhatItWasFor) {
  EXPECT_THAT(failure_of([&] { device.read(host.data(), filled_with('a'), kSize); }),
              AllOf(HasSubstr(on_gpu + "for a copy to the host"), HasSubstr("control.timeout")));
}

TEST_F(OnAStalledGpu, TheInnermostScopesCheckEndsAWait) {
  const auto wait = [&] { device.read(host.data(), filled_with('a'), kSize); };
  gpus.own_stream(0).is_stalled = true;
  DeviceWatch watch(HUGE_VAL);
  const DeviceWatch::Scope outer(watch, [] { throw Error(SK_ERROR_RANKS, "outer"); });
  {
    const DeviceWatch::Scope inner(watch, [] { throw Error(SK_ERROR_RANKS, "inner"); });
    EXPECT_EQ(message_of(wait), "inner");
  }
  EXPECT_EQ(message_of(wait), "outer");
  gpus.own_stream(0).is_stalled = false;
}

TEST_F(OnAStalledGpu, AnotherThreadSeesACallThatIsHeldUp) {
  DeviceWatch watch(kShortPatience);
  std::unique_lock held = gpus.hold_up_calls();
  auto call = std::async(std::launch::async, [&] {
    const DeviceWatch::Scope scope(watch, nullptr);
    device.record();
  });
  std::optional<Error> error;
  while (!(error = watch.overdue())) std::this_thread::yield();
  held.unlock();
  call.get();
  EXPECT_THAT(error.value().what(), HasSubstr(on_gpu + "for CUDA to record an event"));
  EXPECT_FALSE(watch.overdue());
}

TEST_F(OnAStalledGpu, ACopyThatWasGivenUpSpoilsNoLaterLoad) {
  failure_of([&] { device.read(host.data(), filled_with('a'), kSize); });
  std::byte* target = filled_with('b');
  device.write(target, kSize, [](std::byte* run, auto, auto size) { std::memset(run, 'c', size); });
  EXPECT_EQ(*gpus.reach(target), std::byte{'c'});
}

TEST_F(OnAStalledGpu, ACopyThatWasGivenUpSpoilsNoLaterSave) {
  // The larger one fills the pool, so that the thread that writes waits for the device too.
  for (const std::size_t bytes : {kSize, 3 * kBlockBytes}) {
    EXPECT_THAT(failure_of([&] { write_snapshot("", filled_with('a', bytes), bytes); }),
                HasSubstr(on_gpu + "for the copy of its tensors"));
    EXPECT_EQ(write_snapshot("header", filled_with('b'), 2), "headerbb");
  }
}

TEST(DeviceWatch, TimeInWhichTheProcessWasStoppedDoesNotCount) {
  DeviceWatch watch(0.6);
  const DeviceWatch::Scope scope(watch, nullptr);
  const DeviceWait wait("nothing");
  // To the watch, a stop is a stretch in which nobody looks.
  std::this_thread::sleep_for(std::chrono::milliseconds(700));
  EXPECT_FALSE(watch.overdue());
}

}  // namespace
}  // namespace shardkeep
