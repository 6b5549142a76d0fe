// State on its way to core, and what core offers in return.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "shardkeep/trainer.h"
#include "state/piece.h"

namespace shardkeep::detail {

using Json = nlohmann::json;

// What this rank holds of one object. It keeps the tensors' memory valid for as long as it lives.
class Description {
 public:
  Description(std::string name, std::uint32_t kind) : name(std::move(name)), kind(kind) {}

  // `spread` is for a piece that is the whole tensor.
  void add(std::string name, Piece piece, std::uint32_t spread, bool frozen = false);
  // If the tensor was met under another name, adds this one as an alias and returns false.
  bool is_first(const std::string& name, const at::Tensor& tensor);
  void add_value(std::string name, const Json& value, std::uint32_t spread);
  void watch(const at::Tensor& memory);
  // Makes it this rank's part of an object that is the union of all ranks' parts.
  void set_split();

  void send(sk_state* state) const;

  const std::string name;
  const std::uint32_t kind;
  std::string distributed_type = "local";
  std::uint32_t flags = 0;
  std::uint64_t kept_bytes = 0;
  std::function<void(sk_state*)>
      by_core;  // for an object that core describes, in place of all else

 private:
  struct Held {
    std::string name;
    Piece piece;  // of at most one box, which is all of `local`
    std::uint32_t spread = 0;
    bool frozen = false;
  };
  struct Value {
    std::string name;
    std::string json;
    std::uint32_t spread = 0;
  };

  std::vector<Held> tensors_;
  std::map<const void*, std::string> first_names_;
  std::map<std::string, std::string> aliases_;
  std::vector<Value> values_;
  std::vector<at::Tensor> watched_;
  std::uint64_t version_ = 0;
};

struct Stored {
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> shape;

  at::Tensor allocate(const at::Tensor& beside = {}) const;
  bool fits(const at::Tensor& tensor) const;
};

// What a load, a gather or a read has of one object.
struct Offer {
  Offer(const sk_object& source, std::uint32_t source_rank);

  const Stored* find(const std::string& tensor) const;
  // These two throw if there is none.
  const Stored& tensor(const std::string& tensor) const;
  const Json& value(const std::string& value) const;

  sk_object source;  // valid until the destination is sent
  std::string name;
  std::uint32_t kind;
  std::uint32_t flags;
  std::uint32_t source_rank;
  std::map<std::string, Stored> tensors;
  std::map<std::string, std::string> aliases;
  std::map<std::string, Json> values;
};

}  // namespace shardkeep::detail
