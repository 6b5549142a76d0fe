#include "bucket/download.h"

#include <cstring>

#include "base/checksum.h"
#include "base/thread.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kLeastWindowBytes = 64 << 10;
constexpr std::uint64_t kMostWindowBytes = 16 << 20;
constexpr std::uint64_t kMostRequestBytes = 64 << 20;
constexpr std::uint64_t kWindowRequestBytes = 2 << 20;
constexpr std::size_t kMostWindows = 6;

}  // namespace

class Downloads::Input final : public InputFile {
 public:
  Input(Downloads& owner, Connection& connection, Connection::Entry object)
      : owner_(owner), connection_(connection), object_(std::move(object)) {}

  std::uint64_t size() const override { return object_.status.size; }
  // It never changes, since every read is on the condition of that version.
  FileStamp stamp() const override {
    Checksum of_version;
    of_version.add(object_.status.version);
    return {size(), of_version.value()};
  }

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    scan(offset, bytes, [&](auto run) { data = ::mempcpy(data, run.data(), run.size()); });
  }

  void fetch(std::uint64_t offset, void* data, std::size_t bytes) override {
    check_within(offset, bytes);
    fetch_in_parts(offset, static_cast<std::byte*>(data), bytes, kMostRequestBytes);
  }

  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    check_within(offset, bytes);
    for (const std::uint64_t end = offset + bytes; offset < end;) {
      const std::uint64_t count = std::min(kMostWindowBytes, end - offset);
      const Window window = window_with(offset, count);
      visit({window.bytes.get() + (offset - window.offset), count});
      if (owner_.on_read_) owner_.on_read_(count);
      offset += count;
    }
  }

  bool link(const Path& name) override {
    if (!have_same_origin(name, connection_.path_of(""))) return false;
    return connection_.copy(object_, Url(name).key);
  }

 private:
  void check_within(std::uint64_t offset, std::uint64_t bytes) const {
    if (offset <= size() && bytes <= size() - offset) return;
    throw Error(SK_ERROR_IO, "{} ended early while it was read; copy it again if it is cut short",
                connection_.path_of(object_.key).string());
  }

  void fetch_in_parts(std::uint64_t offset, std::byte* data, std::uint64_t bytes,
                      std::uint64_t part) {
    std::vector<std::uint64_t> starts;
    for (std::uint64_t at = 0; at < bytes; at += part) starts.push_back(at);
    share_out(starts, std::clamp<std::size_t>(starts.size(), 1, 8) - 1, [&](std::uint64_t at) {
      connection_.read(object_, offset + at, data + at, std::min(part, bytes - at));
    });
  }

  Window window_with(std::uint64_t offset, std::uint64_t count) {
    const auto is_own = [&](const Window& one) {
      return one.connection == &connection_ && one.key == object_.key &&
             one.version == object_.status.version;
    };
    std::unique_lock lock(owner_.mutex_);
    std::list<Window>& windows = owner_.windows_;
    const auto found = std::ranges::find_if(windows, is_own);
    Window window = found != windows.end() ? *found : Window();
    lock.unlock();
    const bool goes_on = offset >= window.offset && offset <= window.offset + window.size;
    if (!goes_on || offset + count > window.offset + window.size) {
      const std::uint64_t wanted = std::max(count, goes_on ? 2 * window.size : 0);
      const std::uint64_t bytes =
          std::min(std::clamp(wanted, kLeastWindowBytes, kMostWindowBytes), size() - offset);
      window = {&connection_, object_.key, object_.status.version,
                offset,       bytes,       make_blocks(bytes)};
      fetch_in_parts(offset, window.bytes.get(), bytes, kWindowRequestBytes);
    }
    lock.lock();
    windows.remove_if(is_own);
    // A small file, such as a manifest, is often read again.
    if (offset + count < size() || window.size <= kWindowRequestBytes) windows.push_front(window);
    if (windows.size() > kMostWindows) windows.pop_back();
    return window;
  }

  Downloads& owner_;
  Connection& connection_;
  const Connection::Entry object_;
};

std::unique_ptr<InputFile> Downloads::open(Connection& connection, Connection::Entry object) {
  return std::make_unique<Input>(*this, connection, std::move(object));
}

}  // namespace shardkeep
