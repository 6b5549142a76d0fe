#include "reading/held_files.h"

#include <chrono>

#include "base/checksum.h"
#include "format/file_check.h"
#include "io/forwarding.h"
#include "system/descriptors.h"

namespace shardkeep {

namespace {

thread_local bool is_in_later_attempt = false;

}  // namespace

bool has_been_overtaken() { return is_in_later_attempt; }

void retry_if_taken_away(const std::function<void()>& attempt) {
  const std::shared_ptr<void> reset(nullptr, [](void*) { is_in_later_attempt = false; });
  constexpr int kLeastAttempts = 5;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  for (int attempts = 1;; ++attempts) {
    try {
      return attempt();
    } catch (const Error& error) {
      if (error.code() != kTakenAway) throw;
      is_in_later_attempt = true;
      if (attempts < kLeastAttempts || std::chrono::steady_clock::now() < deadline) continue;
      throw Error(
          SK_ERROR_IO,
          "{}, in each of {} attempts. Have the job that writes there keep more checkpoints",
          error.what(), attempts);
    }
  }
}

class HeldFiles::Input final : public ForwardingInput {
 public:
  Input(const HeldFiles& files, const Path& path, const Held& held)
      : ForwardingInput(files.unchanged(path, held)), files_(files), path_(path), held_(held) {}

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    explaining([&] { ForwardingInput::read(offset, data, bytes); });
  }
  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    explaining([&] { ForwardingInput::scan(offset, bytes, visit); });
  }

 private:
  void explaining(const std::function<void()>& action) const {
    try {
      action();
    } catch (const Error& error) {
      const bool is_taken =
          error.code() == SK_ERROR_IO && (stamp() != held_.stamp || !files_.inner_.status(path_));
      throw is_taken ? taken_away(path_) : error;
    }
  }

  const HeldFiles& files_;
  const Path& path_;
  const Held& held_;
};

void HeldFiles::make_room(std::size_t count) {
  // The program's other threads need some too.
  const std::int64_t reserve = 2 * kWorkingDescriptors;
  spare_descriptors_ =
      make_room_for_descriptors(static_cast<std::int64_t>(count) + reserve) - reserve;
}

bool HeldFiles::hold(const std::string& path) {
  if (held_.contains(checkpoint_ / path)) return true;
  Held held;
  try {
    held.input = open_listed(inner_, checkpoint_, path);
  } catch (const Error&) {
    return false;
  }
  held.stamp = held.input->stamp();
  statuses_[checkpoint_ / path] = {.size = held.input->size()};
  for (Path above = Path(path).parent_path(); !above.empty(); above = above.parent_path()) {
    statuses_[checkpoint_ / above] = {.is_directory = true};
  }
  if (--spare_descriptors_ < 0) held.input.reset();
  lacks_descriptors_ = lacks_descriptors_ || !held.input;
  held_[checkpoint_ / path] = std::move(held);
  return true;
}

void HeldFiles::anchor(Store& store) {
  std::vector<InputFile*> inputs;
  for (const auto& [path, held] : held_) {
    if (held.input) inputs.push_back(held.input.get());
  }
  anchors_ = store.anchor(checkpoint_, inputs);
}

HeldFiles::Stamps HeldFiles::stamps() const {
  Stamps stamps;
  for (const auto& [path, held] : held_)
    stamps.emplace_back(hash_of(path.native()), hash_of(to_wire(held.stamp)));
  return stamps;
}

void HeldFiles::check_unchanged() const {
  for (const auto& [path, held] : held_) {
    const std::shared_ptr<InputFile> input = reach(path, held);
    // A stale file has no stamp.
    const FileStamp now = input ? input->stamp() : FileStamp();
    if (now != held.stamp && now != FileStamp()) throw taken_away(path);
  }
}

void HeldFiles::check_present() const {
  if (lacks_descriptors_) require_descriptors(kWorkingDescriptors, "a load");
  for (const auto& [path, held] : held_) unchanged(path, held);
}

// Null if it is gone.
std::shared_ptr<InputFile> HeldFiles::reach(const Path& path, const Held& held) const {
  try {
    return held.input ? held.input : inner_.open(path);
  } catch (const Error&) {
    if (inner_.status(path)) throw;
    return nullptr;
  }
}

std::shared_ptr<InputFile> HeldFiles::unchanged(const Path& path, const Held& held) const {
  std::shared_ptr<InputFile> input = reach(path, held);
  if (!input || input->stamp() != held.stamp) throw taken_away(path);
  return input;
}

std::optional<FileStatus> HeldFiles::status(const Path& path) {
  const auto known = statuses_.find(path);
  return known != statuses_.end() ? known->second : inner_.status(path);
}

std::unique_ptr<InputFile> HeldFiles::open(const Path& path) {
  const auto known = held_.find(path);
  if (known == held_.end()) return inner_.open(path);
  return std::make_unique<Input>(*this, known->first, known->second);
}

}  // namespace shardkeep
