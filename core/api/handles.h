// What the ABI's opaque types are.
#pragma once

#include <pthread.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "keeper/keeper.h"

namespace shardkeep {

// How many forks lie between this process and the first that asked. Unlike getpid(), which is a
// system call, it is cheap enough for every collective.
inline unsigned fork_depth() {
  static std::atomic<unsigned> depth =
      static_cast<unsigned>(::pthread_atfork(nullptr, nullptr, [] { ++depth; }));
  return depth;
}

// A forked child has a copy of the memory but none of the threads, and its locks may be held for
// ever, so there the value is neither used nor destroyed.
template <typename T>
class ProcessBound {
 public:
  explicit ProcessBound(std::unique_ptr<T> value) : value_(std::move(value)) {}
  ~ProcessBound() {
    if (is_forked()) static_cast<void>(value_.release());
  }
  ProcessBound(const ProcessBound&) = delete;
  ProcessBound& operator=(const ProcessBound&) = delete;

  bool is_forked() const { return fork_depth() != process_; }
  const T& unchecked() const { return *value_; }

  T* operator->() const {
    if (is_forked()) {
      throw Error(
          SK_ERROR_CALL,
          "the keeper belongs to the process that this one was forked from; use it only there");
    }
    return value_.get();
  }

 private:
  std::unique_ptr<T> value_;
  const unsigned process_ = fork_depth();
};

template <typename T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(SK_ERROR_CALL, "the argument '{}' is NULL", name);
  return pointer;
}

}  // namespace shardkeep

struct sk_gate {
  const shardkeep::ProcessBound<shardkeep::Keeper>& keeper;
  shardkeep::Gate::Group& group;
  // For sk_gate_bypass, to which each pointer that it followed would be a miss of the cache.
  shardkeep::SharedCounter& counter = *group.own;
  const unsigned process = shardkeep::fork_depth();
};

struct sk_keeper : shardkeep::ProcessBound<shardkeep::Keeper> {
  using ProcessBound::ProcessBound;

  std::mutex mutex;
  std::map<const shardkeep::Gate::Group*, sk_gate> gates;
};
