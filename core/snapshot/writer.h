// Takes one rank's snapshot and writes it in the background.
#pragma once

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "format/data_files.h"
#include "format/manifest.h"
#include "io/files.h"
#include "snapshot/data_output.h"
#include "snapshot/early_copy.h"
#include "snapshot/joint_output.h"
#include "snapshot/pool.h"
#include "store/store.h"
#include "system/progress_bar.h"

namespace shardkeep {

// A failure leaves partial files behind, for whoever owns the directory to remove.
class Writer {
 public:
  // Called now and then during a wait; throws to end it.
  using Check = std::function<void()>;

  // A wait throws once the store has taken no more bytes for `patience_seconds`, however long all
  // of them take.
  Writer(Pool& pool, std::vector<DataFile> data, DataOutput output,
         double patience_seconds = HUGE_VAL);
  // Abandons what is not yet written.
  ~Writer();
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  // Copies the tensors into the pool, at the pace of the disk once the pool is full. Afterwards,
  // also if it throws, their memory is not needed, unless a device has missed its deadline: that
  // of the DeviceWatch under which the writer was made. For a device, the pool must be pinned.
  void copy(const Check& check, EarlyCopy early = {});

  // In place of that, for data that has only sizes: takes each file's bytes from one of these.
  void copy_files(Files& files, const std::vector<Path>& sources, const Check& check);

  // Starts the writing, unless a full pool has. Until then it would slow the copies of all ranks.
  // Waits until the files are durable.
  std::vector<FileRecord> finish(const Check& check);

  // After `finish`: this rank's shares of the joint files.
  const std::deque<JointOutput>& joint_outputs() const { return joint_; }
  // Likewise, if those are whole files within a bundle, of which these are the records.
  std::vector<FileRecord> with_joint_checksums(std::vector<FileRecord> records) const;

  WorkDone copied() const { return {copied_bytes_, written().of}; }  // for the copying thread
  WorkDone written() const;

 private:
  struct Chunk {
    Pool::Block block;
    std::size_t bytes = 0;
    Events filled;
  };

  // Of the file that is being copied.
  struct Filling {
    const std::string& part;
    EarlyCopy& early;
    Chunk& chunk;
    std::uint64_t offset = 0;
  };

  void copy_view(const View& view, Filling& file, const Check& check);
  Events record_downloads() const;
  void finish_downloads();
  void start_writing();
  Pool::Block take_block(const Check& check);
  void check_progress();
  void push(Chunk& chunk);
  // For the thread that writes. Throws once the writer is abandoned.
  std::unique_lock<std::mutex> wait_until(const std::function<bool()>& condition);
  Chunk pop();
  template <typename Output>
  void pass_on(std::uint64_t bytes, Output& output);
  void write_file(const DataFile& file);
  void run();

  Pool& pool_;
  const std::vector<DataFile> data_;
  DataOutput output_;
  std::deque<JointOutput> joint_;
  const double patience_seconds_;

  std::set<Device*> devices_;  // that have been asked for a copy
  DeviceWatch watch_;          // over the thread that writes

  std::uint64_t copied_bytes_ = 0;
  std::atomic<std::uint64_t> written_bytes_ = 0;
  std::atomic<bool> has_moved_ = false;
  double idle_seconds_ = 0;  // only those in which this process ran and waited

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Chunk> queue_;
  bool may_write_ = false;
  bool abandoned_ = false;
  std::optional<std::vector<FileRecord>> written_;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardkeep
