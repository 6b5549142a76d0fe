#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "bucket/store_plugin.h"
#include "system/memory.h"

namespace shardkeep {

// Opens objects as files. Each request takes long however few its bytes, so they read ahead while
// they are read in order, and the last few ranges are kept. Thread-safe, and outlives its files.
class Downloads {
 public:
  // Told of the bytes of each read. It may throw to end the work.
  using OnRead = std::function<void(std::uint64_t bytes)>;

  explicit Downloads(OnRead on_read) : on_read_(std::move(on_read)) {}

  std::unique_ptr<InputFile> open(Connection& connection, Connection::Entry object);

 private:
  class Input;
  struct Window {
    const Connection* connection = nullptr;
    std::string key;
    std::string version;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    Blocks bytes;
  };

  const OnRead on_read_;
  std::mutex mutex_;
  std::list<Window> windows_;  // the latest first, and one of each object
};

}  // namespace shardkeep
