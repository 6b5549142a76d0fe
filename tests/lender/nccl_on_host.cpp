// What hooks/nccl uses of the CUDA runtime and of NCCL, for four threads on the host. Everything is
// done at once, so this shows what the lender asks for, but nothing of its streams.
#include <nccl.h>

#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "elementwise.h"

struct ncclComm {
  std::string name;
  int rank = 0;
  int ranks = 1;
  int splits = 0;
};

namespace {

using shardkeep::nccl::Elementwise;
using shardkeep::nccl::launch;

constexpr int kGpus = 4;

struct Mail {
  std::mutex mutex;
  std::condition_variable has_news;
  std::map<std::tuple<std::string, int, int>, std::deque<std::string>> boxes;
};

Mail& mail() {
  static Mail all;
  return all;
}

thread_local bool is_in_group = false;
thread_local std::vector<std::function<void()>> deferred;

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  const bool is_byte = type == ncclInt8 || type == ncclUint8;
  return count * (is_byte ? 1 : type == ncclFloat64 ? 8 : type == ncclFloat32 ? 4 : 2);
}

void post(const ncclComm& comm, int to, const void* data, std::size_t bytes) {
  const std::lock_guard lock(mail().mutex);
  mail().boxes[{comm.name, comm.rank, to}].emplace_back(static_cast<const char*>(data), bytes);
  mail().has_news.notify_all();
}

void take(const ncclComm& comm, int from, void* data, std::size_t bytes) {
  std::unique_lock lock(mail().mutex);
  std::deque<std::string>& box = mail().boxes[{comm.name, from, comm.rank}];
  mail().has_news.wait(lock, [&] { return !box.empty(); });
  if (box.front().size() != bytes) std::abort();
  box.front().copy(static_cast<char*>(data), bytes);
  box.pop_front();
}

// Of what every rank has posted.
void take_sum(const ncclComm& comm, void* sum, std::size_t count, ncclDataType_t type) {
  std::vector<double> other(count);
  take(comm, 0, sum, bytes_of(count, type));
  for (int from = 1; from < comm.ranks; ++from) {
    take(comm, from, other.data(), bytes_of(count, type));
    launch({Elementwise::Kind::kAdd, std::ssize(other), {sum, type}, {other.data(), type}},
           nullptr);
  }
}

ncclResult_t receive(std::function<void()> action) {
  is_in_group ? deferred.push_back(std::move(action)) : action();
  return ncclSuccess;
}

}  // namespace

cudaError_t shardkeep::nccl::launch(const Elementwise& operation, cudaStream_t) {
  for (std::int64_t at = 0; at < operation.count; ++at) operation.apply(at);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = kGpus, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaMallocAsync(void** memory, std::size_t bytes, cudaStream_t) {
  *memory = std::memset(std::malloc(bytes), 0xff, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return std::free(memory), cudaSuccess; }

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t) {
  return std::memset(memory, value, bytes), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "an error"; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  return *ranks = comm->ranks, ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return *gpu = comm->rank, ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return delete comm, ncclSuccess; }

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int*) {
  for (int rank = 0; rank < ranks; ++rank) comms[rank] = new ncclComm{"all", rank, ranks};
  return ncclSuccess;
}

// Its keys are the ranks.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int, ncclComm_t* made, ncclConfig_t*) {
  std::vector<int> colors(comm->ranks);
  ncclAllGather(&color, colors.data(), sizeof color, ncclUint8, comm, nullptr);
  *made = new ncclComm{std::to_string(comm->splits++) + "/" + std::to_string(color), 0, 0};
  for (int rank = 0; rank < comm->ranks; ++rank) {
    if (rank == comm->rank) (*made)->rank = (*made)->ranks;
    (*made)->ranks += colors[rank] == color ? 1 : 0;
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return is_in_group = true, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  is_in_group = false;
  for (const auto& action : std::exchange(deferred, {})) action();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int to,
                      ncclComm_t comm, cudaStream_t) {
  // Outside a group, two ranks that send to each other would wait for ever.
  if (!is_in_group) return ncclInvalidUsage;
  return post(*comm, to, data, bytes_of(count, type)), ncclSuccess;
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int from, ncclComm_t comm,
                      cudaStream_t) {
  return receive([=] { take(*comm, from, data, bytes_of(count, type)); });
}

ncclResult_t ncclBroadcast(const void* given, void* result, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  for (int to = 0; comm->rank == root && to < comm->ranks; ++to) {
    post(*comm, to, given, bytes_of(count, type));
  }
  return ncclRecv(result, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* given, void* result, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  for (int root = 0; root < comm->ranks; ++root) {
    void* part = static_cast<char*>(result) + root * bytes_of(count, type);
    ncclBroadcast(given, part, count, type, root, comm, stream);
  }
  return ncclSuccess;
}

ncclResult_t ncclReduce(const void* given, void* result, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t, int root, ncclComm_t comm, cudaStream_t) {
  post(*comm, root, given, bytes_of(count, type));
  if (comm->rank == root) take_sum(*comm, result, count, type);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* given, void* result, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t) {
  for (int to = 0; to < comm->ranks; ++to) post(*comm, to, given, bytes_of(count, type));
  return take_sum(*comm, result, count, type), ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* given, void* result, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t, ncclComm_t comm, cudaStream_t) {
  const std::size_t bytes = bytes_of(count, type);
  for (int to = 0; to < comm->ranks; ++to) {
    post(*comm, to, static_cast<const char*>(given) + to * bytes, bytes);
  }
  return take_sum(*comm, result, count, type), ncclSuccess;
}
