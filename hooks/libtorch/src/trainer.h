// A keeper's tracked objects, and the callbacks by which core reads and fills them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "tracked/tracked.h"

namespace shardkeep::detail {

// Its callbacks run on any thread.
class Trainer {
 public:
  explicit Trainer(std::shared_ptr<World> world) : world_(std::move(world)) {}

  sk_trainer table();

  Objects objects() const;
  void set_objects(Objects objects);

 private:
  // With the objects, in case the program replaces one while a save still reads this mark.
  struct Kept {
    Objects objects;
    std::map<std::string, std::any> copies;
  };

  void all_gather(const void* mine, std::uint64_t bytes, void* all);
  void keep(std::uint64_t* token);
  void describe(const sk_query* query, sk_state* state, std::uint64_t* token);
  void current_stream(std::uint32_t device, void** stream);
  std::uint64_t hold(std::shared_ptr<void> thing);
  void release(std::uint64_t token);

  const std::shared_ptr<World> world_;
  mutable std::mutex mutex_;
  Objects objects_;
  std::map<std::uint64_t, std::shared_ptr<void>> held_;
  std::uint64_t tokens_ = 0;
};

// For one load, gather or read.
class Receiver {
 public:
  // `forget` is called if core turns to a newer checkpoint, and the offers so far are void.
  explicit Receiver(
      std::function<Restoration(const Offer&)> prepare, std::function<void()> forget = [] {});
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  const sk_receiver* table() const { return &table_; }

 private:
  void prepare(const sk_contents* contents, sk_state* destinations);
  void finish(const char* object, std::uint32_t repairs);
  void begin_again();

  const std::function<Restoration(const Offer&)> prepare_;
  const std::function<void()> forget_;
  sk_receiver table_;
  std::map<std::string, Restoration> restorations_;
};

}  // namespace shardkeep::detail
