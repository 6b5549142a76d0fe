// What docs/reference/gpu.md has a C++ trainer do to join its ranks over NCCL.
#include <iostream>
#include <shardkeep/libtorch/nccl.hpp>

int main() try {
  const at::Device device(at::kCUDA, 0);
  const auto world = shardkeep::World::from_environment(shardkeep::nccl_groups(device), device);
  world->group()->barrier()->wait();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
