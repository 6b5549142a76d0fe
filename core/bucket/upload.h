#pragma once

#include <memory>
#include <mutex>
#include <semaphore>
#include <string>

#include "bucket/store_plugin.h"
#include "system/memory.h"

namespace shardkeep {

// Files on their way into buckets. Together they have ten parts under way, in 88 MiB that are kept
// for the next. Thread-safe.
class Uploads {
 public:
  // It takes its bytes in order. This and the connection outlive it. A very large file needs
  // larger parts, and so must tell its `bytes`.
  std::unique_ptr<OutputFile> create(Connection& connection, std::string key, std::uint64_t bytes);

 private:
  class Output;
  static constexpr int kPartsUnderWay = 10;

  Blocks take_buffer(std::size_t bytes);
  void give_back(Blocks buffer);

  std::counting_semaphore<kPartsUnderWay> turns_{kPartsUnderWay};
  std::mutex mutex_;
  std::vector<Blocks> buffers_;
};

}  // namespace shardkeep
