// Runs the lenders' suite on Shardkeep::nccl, with a thread for each GPU.
#include <array>
#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>

#include "shardkeep/nccl.h"
#include "suite.h"

namespace {

void copy_in_order(void* to, const void* from, std::size_t bytes) {
  cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);
}

bool passes(ncclComm_t communicator, int rank, int ranks) {
  cudaSetDevice(rank);
  sk_nccl* nccl = nullptr;
  std::array<char, 4096> failures{};
  sk_error* error = sk_nccl_create(communicator, cudaStreamPerThread, &nccl);
  if (error == nullptr) {
    error = run_lender_suite(sk_nccl_lender(nccl), rank, ranks, copy_in_order, failures.data(),
                             failures.size());
  }
  const char* report = error != nullptr ? sk_error_message(error) : failures.data();
  const bool has_passed = *report == '\0';
  std::printf("rank %d: %s\n", rank, has_passed ? "passed" : report);
  sk_error_destroy(error);
  sk_nccl_destroy(nccl);
  ncclCommDestroy(communicator);
  return has_passed;
}

}  // namespace

int main() {
  int ranks = 0;
  cudaGetDeviceCount(&ranks);
  std::vector<ncclComm_t> communicators(ranks);
  if (ranks == 0 || ncclCommInitAll(communicators.data(), ranks, nullptr) != ncclSuccess) {
    std::puts("NCCL finds no GPU");
    return 2;
  }
  std::atomic<int> passed = 0;
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] { passed += passes(communicators[rank], rank, ranks); });
  }
  threads.clear();
  return passed == ranks ? 0 : 1;
}
