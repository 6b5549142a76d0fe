#include "gates.h"

#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace shardkeep::nccl {
namespace {

void check(sk_error* error) {
  const std::unique_ptr<sk_error, void (*)(sk_error*)> owned(error, sk_error_destroy);
  if (error != nullptr) throw std::runtime_error(sk_error_message(error));
}

}  // namespace

Gates::Gates(sk_keeper* keeper, std::string name, double seconds)
    : keeper_(keeper), name_(std::move(name)), seconds_(seconds) {}

sk_gate* Gates::add(std::uint32_t first, std::uint32_t size, std::uint32_t stride) {
  const std::string name = name_ + "/" + std::to_string(groups_++);
  if (keeper_ == nullptr || size == 1) return nullptr;
  std::vector<std::uint32_t> members(size);
  for (std::uint32_t place = 0; place < size; ++place) members[place] = first + place * stride;
  sk_gate* gate = nullptr;
  check(sk_keeper_gate(keeper_, name.c_str(), members.data(), members.size(), &gate));
  return gate;
}

void Gates::pass(sk_gate* gate, const char* collective) const {
  if (gate == nullptr) return;
  std::uint32_t is_open = 0;
  check(sk_gate_reach(gate, collective, &is_open));
  if (is_open != 0) return;
  sk_error* error = sk_gate_wait(gate, seconds_, nullptr);
  if (error != nullptr) sk_gate_withdraw(gate);
  check(error);
}

}  // namespace shardkeep::nccl
