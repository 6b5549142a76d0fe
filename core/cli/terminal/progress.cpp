#include "cli/terminal/progress.h"

#include "base/error.h"
#include "io/forwarding.h"
#include "store/any/any_store.h"

namespace shardkeep {
namespace {

class MeteredInput final : public ForwardingInput {
 public:
  using ForwardingInput::ForwardingInput;

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    ForwardingInput::read(offset, data, bytes);
    Progress::note_read(bytes);
  }

  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    ForwardingInput::scan(offset, bytes, [&](std::span<const std::byte> run) {
      visit(run);
      Progress::note_read(run.size());
    });
  }
};

class MeteredFiles final : public ForwardingFiles {
 public:
  MeteredFiles() : ForwardingFiles(posix_file_system()) {}

  std::unique_ptr<InputFile> open(const Path& path) override {
    return std::make_unique<MeteredInput>(inner().open(path));
  }
};

std::function<UrlSettings()>& url_settings() {
  static std::function<UrlSettings()> find;
  return find;
}

}  // namespace

Progress::Progress(std::string label, std::uint64_t bytes)
    : label_(std::move(label)), work_{.of = bytes} {
  bar_.show(label_, work_);
  current_ = this;
}

Progress::~Progress() { current_ = nullptr; }

void Progress::note_read(std::uint64_t bytes) {
  if (current_ == nullptr) return;
  current_->work_.bytes += bytes;
  current_->bar_.show(current_->label_, current_->work_);
  if (const std::optional<int> signal = current_->catcher_.take()) {
    signal_ = *signal;
    throw Error(SK_ERROR_INTERRUPTED, "interrupted while {}", current_->label_);
  }
}

void find_url_settings_by(std::function<UrlSettings()> find) { url_settings() = std::move(find); }

Store& metered_store() {
  static MeteredFiles files;
  // Never destroyed, which would be after the statics of the plugins' libraries.
  static auto* const store =
      new AnyStore([] { return url_settings()(); }, files, Progress::note_read);
  return *store;
}

}  // namespace shardkeep
