// Takes one rank's snapshot and writes it in the background.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "store/data_files.h"
#include "store/file_system.h"
#include "store/manifest.h"
#include "store/pool.h"

namespace shardkeep {

// A directory with data files, and the id in their names.
struct FileSet {
  Path directory;
  std::string id;
};

// A failure leaves partial files behind, for whoever owns the directory to remove.
class Writer {
 public:
  // Called now and then during a wait; throws to end it.
  using Check = std::function<void()>;

  // Files that equal those of `earlier` are linked.
  Writer(FileSystem& files, Pool& pool, std::vector<DataFile> data, int rank, FileSet target,
         std::optional<FileSet> earlier);
  // Abandons what is not yet written.
  ~Writer();
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  // Copies the tensors into the pool, at the pace of the disk once the pool is full. Afterwards
  // their memory is not needed.
  void copy(const Check& check);

  // Waits until the files are durable.
  std::vector<FileRecord> finish(const Check& check);

 private:
  struct Chunk {
    Pool::Block block;
    std::size_t bytes = 0;
  };

  void copy_view(const View& view, Chunk& chunk, const Check& check);
  Pool::Block take_block(const Check& check);
  void push(Chunk& chunk);
  Chunk pop();
  FileRecord write_file(const DataFile& file);
  void run();

  FileSystem& files_;
  Pool& pool_;
  const std::vector<DataFile> data_;
  const int rank_;
  const FileSet target_;
  const std::optional<FileSet> earlier_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Chunk> queue_;
  bool abandoned_ = false;
  std::optional<std::vector<FileRecord>> written_;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardkeep
