#include "support/simulated_disk.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace shardkeep {
namespace {

[[noreturn]] void refuse_operation(const Path& path, const char* reason) {
  throw Error(SK_ERROR_IO, "{}: {}", path.string(), reason);
}

}  // namespace

bool DiskImage::Change::shares_a_name_with(const Change& other) const {
  return (from && (from == other.from || from == other.to)) ||
         (to && (to == other.from || to == other.to));
}

void DiskImage::Change::apply(std::map<Name, int>& names) const {
  if (from) names.erase(*from);
  if (to) names[*to] = inode;
}

void DiskImage::change(const Change& change) {
  change.apply(names_);
  unsynced_.push_back(change);
}

void DiskImage::add_predecessors(std::vector<bool>& chosen) const {
  for (std::size_t later = chosen.size(); later-- > 0;) {
    for (std::size_t i = 0; chosen[later] && i < later; ++i) {
      if (unsynced_[i].shares_a_name_with(unsynced_[later])) chosen[i] = true;
    }
  }
}

bool DiskImage::sync(int inode, bool only_pretend) {
  if (Inode& file = inodes_[inode]; !file.is_directory) {
    const bool differs = file.bytes != file.synced_bytes;
    if (!only_pretend) file.synced_bytes = file.bytes;
    return differs;
  }
  std::vector<bool> chosen;
  for (const Change& change : unsynced_) {
    chosen.push_back((change.to ? change.to : change.from).value_or(Name()).first == inode);
  }
  add_predecessors(chosen);
  if (!only_pretend) {
    const std::vector<Change> changes = std::exchange(unsynced_, {});
    for (std::size_t i = 0; i < changes.size(); ++i) {
      chosen[i] ? changes[i].apply(synced_names_) : unsynced_.push_back(changes[i]);
    }
  }
  return std::count(chosen.begin(), chosen.end(), true) > 0;
}

DiskImage DiskImage::keeping(std::vector<bool> changes,
                             const std::function<Bytes(const Inode&)>& left) const {
  add_predecessors(changes);
  DiskImage image;
  image.inodes_ = inodes_;
  for (Inode& file : image.inodes_) {
    if (file.bytes != file.synced_bytes) file.bytes = file.synced_bytes = left(file);
  }
  image.names_ = synced_names_;
  for (std::size_t i = 0; i < changes.size(); ++i) {
    if (changes[i]) unsynced_[i].apply(image.names_);
  }
  image.synced_names_ = image.names_;
  return image;
}

DiskImage DiskImage::all_synced() const {
  return keeping(std::vector(unsynced_.size(), true), [](const Inode& file) { return file.bytes; });
}

std::vector<DiskImage> DiskImage::after_power_loss(int mixtures, std::mt19937_64& random) const {
  const std::size_t count = unsynced_.size();
  const auto lost = [](const Inode& file) { return file.synced_bytes; };
  const auto torn = [&](const Inode& file) {
    std::string bytes = file.bytes->substr(0, random() % (file.bytes->size() + 1));
    if (random() % 2 == 0) bytes.resize(file.bytes->size());
    return std::make_shared<const std::string>(std::move(bytes));
  };
  std::vector<DiskImage> images{keeping(std::vector(count, false), lost), all_synced(),
                                keeping(std::vector(count, true), lost)};
  for (std::size_t one = 0; one < count; ++one) {
    std::vector<bool> alone(count, false);
    std::vector<bool> rest(count, true);
    alone[one] = true;
    rest[one] = false;
    for (std::size_t later = one + 1; later < count; ++later) {
      for (std::size_t i = one; i < later; ++i) {
        if (!rest[i] && unsynced_[i].shares_a_name_with(unsynced_[later])) rest[later] = false;
      }
    }
    images.push_back(keeping(alone, lost));
    images.push_back(keeping(rest, lost));
  }
  for (int mixture = 0; mixture < mixtures; ++mixture) {
    std::vector<bool> some(count);
    for (std::size_t i = 0; i < count; ++i) some[i] = random() % 2 == 0;
    images.push_back(keeping(some, torn));
  }
  return images;
}

std::size_t DiskImage::fingerprint(int inode) const {
  const std::hash<std::string> hash;
  if (!inodes_[inode].is_directory) return hash(*inodes_[inode].bytes);
  std::string entries = "/";
  for (auto it = names_.lower_bound({inode, ""}); it != names_.end() && it->first.first == inode;
       ++it) {
    entries += it->first.second + '/' + std::to_string(fingerprint(it->second)) + '/';
  }
  return hash(entries);
}

class SimulatedDisk::Input final : public InputFile {
 public:
  Input(SimulatedDisk& disk, Path path, int inode)
      : disk_(disk),
        path_(std::move(path)),
        inode_(inode),
        bytes_(disk.image_.inodes_[inode].bytes) {}

  std::uint64_t size() const override { return bytes_->size(); }

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    disk_.look(path_, [&] {
      if (offset + bytes > size()) refuse_operation(path_, "it ended early");
      std::memcpy(data, bytes_->data() + offset, bytes);
    });
  }

  bool link(const Path& name) override {
    try {
      disk_.alter(name, [&] {
        if (!disk_.faults_.has_links || disk_.find(path_) != inode_ || disk_.find(name)) {
          refuse_operation(name, "it cannot be linked");
        }
        disk_.image_.change({std::nullopt, disk_.name_of(name), inode_});
      });
      return true;
    } catch (const Error&) {
      return false;
    }
  }

 private:
  SimulatedDisk& disk_;
  const Path path_;
  const int inode_;
  const DiskImage::Bytes bytes_;
};

class SimulatedDisk::Output final : public OutputFile {
 public:
  Output(SimulatedDisk& disk, Path path, int inode)
      : disk_(disk), path_(std::move(path)), inode_(inode) {}

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    disk_.alter(path_, [&] {
      std::string content = *disk_.image_.inodes_[inode_].bytes;
      content.resize(std::max(content.size(), offset + bytes));
      content.replace(offset, bytes, static_cast<const char*>(data), bytes);
      if (bytes > 0) disk_.set_bytes(inode_, std::move(content));
    });
  }

  void finish() override {
    disk_.alter(path_, [&] { disk_.sync(path_, inode_); });
  }

 private:
  SimulatedDisk& disk_;
  const Path path_;
  const int inode_;
};

class SimulatedDisk::Lock final : public FileLock {
 public:
  Lock(SimulatedDisk& disk, int inode) : disk_(disk), inode_(inode) { disk.locked_.insert(inode); }
  ~Lock() override {
    const std::lock_guard guard(disk_.mutex_);
    disk_.locked_.erase(inode_);
  }

 private:
  SimulatedDisk& disk_;
  const int inode_;
};

void SimulatedDisk::look(const Path& path, const std::function<void()>& action) {
  const std::lock_guard guard(mutex_);
  operations_.push_back(false);
  if (std::ssize(operations_) - 1 == faults_.failing_operation) refuse_operation(path, "injected");
  action();
}

void SimulatedDisk::alter(const Path& path, const std::function<void()>& action) {
  const std::lock_guard guard(mutex_);
  operations_.push_back(true);
  const bool fails = std::ssize(operations_) - 1 == faults_.failing_operation;
  if (!fails || faults_.fails_after_change) {
    action();
    if (on_change) on_change(image_);
  }
  if (fails) refuse_operation(path, "injected");
}

std::optional<int> SimulatedDisk::find(const Path& path) const {
  int inode = 0;
  for (auto part = ++path.begin(); part != path.end(); ++part) {
    if (part->empty()) continue;
    const auto found = image_.names_.find({inode, part->native()});
    if (found == image_.names_.end()) return std::nullopt;
    inode = found->second;
  }
  return inode;
}

int SimulatedDisk::existing(const Path& path) const {
  const std::optional<int> inode = find(path);
  if (!inode) refuse_operation(path, "no such file");
  return *inode;
}

DiskImage::Name SimulatedDisk::name_of(const Path& path) const {
  const int parent = existing(path.parent_path());
  if (!image_.inodes_[parent].is_directory) refuse_operation(path, "not in a directory");
  return {parent, path.filename()};
}

std::vector<std::string> SimulatedDisk::names_in(int inode) const {
  std::vector<std::string> names;
  for (auto it = image_.names_.lower_bound({inode, ""});
       it != image_.names_.end() && it->first.first == inode; ++it) {
    names.push_back(it->first.second);
  }
  return names;
}

int SimulatedDisk::add(const Path& path, bool is_directory) {
  const int inode = static_cast<int>(image_.inodes_.size());
  image_.change({std::nullopt, name_of(path), inode});
  const auto empty = std::make_shared<const std::string>();
  image_.inodes_.push_back({is_directory, empty, empty});
  return inode;
}

void SimulatedDisk::set_bytes(int inode, std::string bytes) {
  image_.inodes_[inode].bytes = std::make_shared<const std::string>(std::move(bytes));
  ++image_.inodes_[inode].changed;
}

void SimulatedDisk::replace_bytes(const Path& path, std::string bytes) {
  const std::lock_guard guard(mutex_);
  set_bytes(existing(path), std::move(bytes));
}

void SimulatedDisk::sync(const Path& path, int inode) {
  const bool was_needed = image_.sync(inode, std::ssize(syncs_) == faults_.ignored_sync);
  syncs_.push_back(was_needed ? std::optional(path) : std::nullopt);
}

std::optional<FileStatus> SimulatedDisk::status(const Path& path) {
  std::optional<FileStatus> status;
  look(path, [&] {
    const std::optional<int> inode = find(path);
    if (!inode) return;
    const DiskImage::Inode& file = image_.inodes_[*inode];
    status.emplace();
    status->is_directory = file.is_directory;
    status->size = file.is_directory ? 0 : file.bytes->size();
    status->inode = *inode;
    status->changed_ns = file.changed;
  });
  return status;
}

std::vector<std::string> SimulatedDisk::list(const Path& directory) {
  std::vector<std::string> names;
  look(directory, [&] {
    const std::optional<int> inode = find(directory);
    if (!inode) return;
    if (!image_.inodes_[*inode].is_directory) refuse_operation(directory, "not a directory");
    names = names_in(*inode);
  });
  return names;
}

std::unique_ptr<InputFile> SimulatedDisk::open(const Path& path) {
  std::unique_ptr<InputFile> input;
  look(path, [&] {
    const int inode = existing(path);
    if (image_.inodes_[inode].is_directory) refuse_operation(path, "not a file");
    input = std::make_unique<Input>(*this, path, inode);
  });
  return input;
}

std::unique_ptr<OutputFile> SimulatedDisk::create(const Path& path) {
  std::unique_ptr<OutputFile> output;
  alter(path, [&] {
    if (find(path)) refuse_operation(path, "it exists");
    output = std::make_unique<Output>(*this, path, add(path, false));
  });
  return output;
}

std::unique_ptr<OutputFile> SimulatedDisk::create_jointly(const Path& path) {
  const std::lock_guard guard(mutex_);
  const std::optional<int> inode = find(path);
  return inode ? std::make_unique<Output>(*this, path, *inode) : create(path);
}

void SimulatedDisk::create_directory(const Path& path) {
  alter(path, [&] {
    if (!find(path)) add(path, true);
  });
}

void SimulatedDisk::rename(const Path& from, const Path& to) {
  alter(to, [&] {
    const int inode = existing(from);
    const std::optional<int> replaced = find(to);
    if (replaced && (image_.inodes_[*replaced].is_directory != image_.inodes_[inode].is_directory ||
                     !names_in(*replaced).empty())) {
      refuse_operation(to, "it is in the way");
    }
    image_.change({name_of(from), name_of(to), inode});
  });
}

void SimulatedDisk::remove(const Path& path) {
  const std::lock_guard guard(mutex_);
  const std::optional<int> inode = find(path);
  if (!inode) return look(path, [] {});
  for (const std::string& name : names_in(*inode)) remove(path / name);
  alter(path, [&] { image_.change({name_of(path), std::nullopt, *inode}); });
}

void SimulatedDisk::sync_file(const Path& path) {
  alter(path, [&] { sync(path, existing(path)); });
}

std::unique_ptr<FileLock> SimulatedDisk::create_lock(const Path& path) {
  std::unique_ptr<FileLock> lock;
  alter(path, [&] {
    const int inode = find(path) ? existing(path) : add(path, false);
    if (locked_.contains(inode)) throw std::logic_error("it would wait for its own lock");
    lock = std::make_unique<Lock>(*this, inode);
  });
  return lock;
}

std::unique_ptr<FileLock> SimulatedDisk::take_abandoned_lock(const Path& path) {
  std::unique_ptr<FileLock> lock;
  look(path, [&] {
    const std::optional<int> inode = find(path);
    if (!inode || !faults_.has_locks || locked_.contains(*inode)) return;
    lock = std::make_unique<Lock>(*this, *inode);
  });
  return lock;
}

}  // namespace shardkeep
