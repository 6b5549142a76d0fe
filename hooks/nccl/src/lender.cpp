#include "lender.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardkeep::nccl {
namespace {

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(result));
}

void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(std::string("NCCL failed: ") + ncclGetErrorString(result));
}

std::pair<ncclDataType_t, std::size_t> type_and_width(const std::string& dtype) {
  if (dtype == "F32") return {ncclFloat32, 4};
  if (dtype == "BF16") return {ncclBfloat16, 2};
  if (dtype == "F16") return {ncclFloat16, 2};
  if (dtype == "F64") return {ncclFloat64, 8};
  if (dtype == "I8") return {ncclInt8, 1};
  throw std::runtime_error("weights of dtype " + dtype + " cannot be sharded over NCCL");
}

std::shared_ptr<CUevent_st> record(cudaStream_t stream) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
  std::shared_ptr<CUevent_st> event(made, cudaEventDestroy);
  check(cudaEventRecord(made, stream));
  return event;
}

// Null counts mean equal parts.
std::vector<sk_span> parts_of(const sk_span& whole, const std::int64_t* counts, std::int64_t size) {
  std::vector<sk_span> parts;
  for (std::int64_t offset = whole.offset; std::ssize(parts) < size; offset += parts.back().count) {
    const std::int64_t count = counts != nullptr ? counts[parts.size()] : whole.count / size;
    parts.push_back({whole.buffer, offset, count});
  }
  return parts;
}

// NCCL starts what `queue` gives it all at once. A group that is left open would swallow later
// calls.
template <typename Queue>
void as_one(const Queue& queue) {
  check(ncclGroupStart());
  try {
    queue();
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  check(ncclGroupEnd());
}

}  // namespace

Lender::Lender(ncclComm_t world, cudaStream_t stream) : world_(world), stream_(stream) {
  check(ncclCommUserRank(world, &rank_));
  check(ncclCommCount(world, &ranks_));
}

Lender::~Lender() {
  for (const Group& group : groups_) {
    if (group.communicator != nullptr) ncclCommDestroy(group.communicator);
    if (group.stream != nullptr) cudaStreamDestroy(group.stream);
  }
}

void Lender::use_gates(sk_keeper* keeper, const char* name, double seconds) {
  if (keeper == nullptr || name == nullptr || !(seconds > 0)) {
    throw std::runtime_error("sk_nccl_use_gates needs a keeper, a name and a time above 0");
  }
  if (!groups_.empty()) throw std::runtime_error("call sk_nccl_use_gates before sk_keeper_shard");
  Gates gates(keeper, name, seconds);
  world_gate_ = gates.add(0, ranks_, 1);
  gates_ = std::move(gates);
}

std::byte* Lender::address(const sk_span& span) const {
  if (span.buffer == 0 || span.buffer > buffers_.size() || !buffer_of(span).memory) return nullptr;
  return buffer_of(span).memory.get() + span.offset * buffer_of(span).width;
}

void Lender::gather_from_hosts(const void* mine, std::uint64_t bytes, void* all) {
  gates_.pass(world_gate_, "all_gather");
  const Memory joined = take_memory(bytes * ranks_);
  std::byte* own = joined.get() + bytes * rank_;
  check(cudaMemcpyAsync(own, mine, bytes, cudaMemcpyHostToDevice, stream_));
  check(ncclAllGather(own, joined.get(), bytes, ncclUint8, world_, stream_));
  // The copy would wait too, but inside the driver, where it can hold up the keeper's threads.
  check(cudaStreamSynchronize(stream_));
  check(cudaMemcpyAsync(all, joined.get(), bytes * ranks_, cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
}

void Lender::allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer) {
  const auto [type, width] = type_and_width(dtype);
  const std::size_t bytes = count * width;
  buffers_.push_back({type, width, bytes, take_memory(bytes)});
  check(cudaMemsetAsync(buffers_.back().memory.get(), 0, bytes, stream_));
  *buffer = buffers_.size();
}

void Lender::set_resident(std::uint64_t buffer, std::uint32_t resident) {
  Buffer& one = buffers_.at(buffer - 1);
  if (resident == 0) one.memory.reset();
  if (resident != 0 && !one.memory) one.memory = take_memory(one.bytes);
}

void Lender::copy(const sk_span* to, const sk_span* from) {
  const std::size_t bytes = to->count * buffer_of(*to).width;
  if (from == nullptr) return check(cudaMemsetAsync(address(*to), 0, bytes, stream_));
  check(
      buffer_of(*to).type == buffer_of(*from).type
          ? cudaMemcpyAsync(address(*to), address(*from), bytes, cudaMemcpyDeviceToDevice, stream_)
          : launch({Elementwise::Kind::kScaledCopy, to->count, numbers_of(*to), numbers_of(*from)},
                   stream_));
}

void Lender::scale(const sk_span* span, double factor) {
  const Numbers numbers = numbers_of(*span);
  check(launch({Elementwise::Kind::kScaledCopy, span->count, numbers, numbers, factor}, stream_));
}

void Lender::add(const sk_span* to, const sk_span* from, double factor) {
  check(launch({Elementwise::Kind::kAdd, to->count, numbers_of(*to), numbers_of(*from), factor},
               stream_));
}

void Lender::quantize(const sk_span* codes, const sk_span* scales, const sk_span* from) {
  if (scales->count == 0) return;
  const std::int64_t block = from->count / scales->count;
  check(launch({Elementwise::Kind::kFindScale, scales->count, numbers_of(*scales),
                numbers_of(*from), 1, nullptr, block},
               stream_));
  check(launch({Elementwise::Kind::kQuantize, codes->count, numbers_of(*codes), numbers_of(*from),
                1, reinterpret_cast<const float*>(address(*scales)), block},
               stream_));
}

void Lender::dequantize(const sk_span* to, const sk_span* codes, const sk_span* scales) {
  if (scales->count == 0) return;
  check(launch({Elementwise::Kind::kDequantize, to->count, numbers_of(*to), numbers_of(*codes), 1,
                reinterpret_cast<const float*>(address(*scales)), to->count / scales->count},
               stream_));
}

void Lender::locate(const sk_span* span, void** data, std::uint32_t* device) {
  int ordinal = 0;
  check(ncclCommCuDevice(world_, &ordinal));
  *data = address(*span);
  *device = SK_CUDA_DEVICE(ordinal);
}

void Lender::split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group) {
  if (size == 0 || stride == 0 || ranks_ % (std::int64_t{size} * stride) != 0) {
    throw std::runtime_error(std::to_string(ranks_) + " ranks do not divide into groups of " +
                             std::to_string(size) + ", " + std::to_string(stride) + " apart");
  }
  gates_.pass(world_gate_, "split");
  Group& made = groups_.emplace_back(Group{.size = size, .place = rank_ / stride % size});
  const auto first = static_cast<int>(rank_ - made.place * stride);
  made.gate = gates_.add(first, size, stride);
  check(ncclCommSplit(world_, first, rank_, &made.communicator, nullptr));
  check(cudaStreamCreateWithFlags(&made.stream, cudaStreamNonBlocking));
  *group = groups_.size();
}

void Lender::all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work) {
  const Group& ranks = join(group, "all_reduce");
  check(ncclAllReduce(address(*summed), address(*summed), summed->count, buffer_of(*summed).type,
                      ncclSum, ranks.communicator, ranks.stream));
  *work = finish(ranks);
}

void Lender::all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work) {
  const Group& ranks = join(group, "all_gather");
  const std::int64_t run = whole->count / ranks.size;
  check(ncclAllGather(address({whole->buffer, whole->offset + ranks.place * run, run}),
                      address(*whole), run, buffer_of(*whole).type, ranks.communicator,
                      ranks.stream));
  *work = finish(ranks);
}

void Lender::reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                            std::uint64_t* work) {
  keep_pace(*whole);
  const Group& ranks = join(group, "reduce_scatter");
  check(ncclReduceScatter(address(*whole), address(*part), part->count, buffer_of(*whole).type,
                          ncclSum, ranks.communicator, ranks.stream));
  *work = finish(ranks);
}

void Lender::broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root,
                       std::uint64_t* work) {
  const Group& ranks = join(group, "broadcast");
  check(ncclBroadcast(address(*span), address(*span), span->count, buffer_of(*span).type,
                      static_cast<int>(root), ranks.communicator, ranks.stream));
  *work = finish(ranks);
}

void Lender::reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root,
                    std::uint64_t* work) {
  keep_pace(*summed);
  const Group& ranks = join(group, "reduce");
  check(ncclReduce(address(*summed), address(*summed), summed->count, buffer_of(*summed).type,
                   ncclSum, static_cast<int>(root), ranks.communicator, ranks.stream));
  *work = finish(ranks);
}

void Lender::all_gather_uneven(std::uint64_t group, const sk_span* whole,
                               const std::int64_t* counts, std::uint64_t* work) {
  const Group& ranks = join(group, "all_gather");
  const std::vector<sk_span> parts = parts_of(*whole, counts, ranks.size);
  as_one([&] {
    for (int place = 0; place < ranks.size; ++place) {
      const sk_span& part = parts[place];
      check(ncclBroadcast(address(part), address(part), part.count, buffer_of(part).type, place,
                          ranks.communicator, ranks.stream));
    }
  });
  *work = finish(ranks);
}

void Lender::all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                        const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work) {
  keep_pace(*from);
  const Group& ranks = join(group, "all_to_all");
  const std::vector<sk_span> sent = parts_of(*from, from_counts, ranks.size);
  const std::vector<sk_span> wanted = parts_of(*to, to_counts, ranks.size);
  const ncclDataType_t type = buffer_of(*to).type;
  as_one([&] {
    for (int place = 0; place < ranks.size; ++place) {
      check(ncclSend(address(sent[place]), sent[place].count, type, place, ranks.communicator,
                     ranks.stream));
      check(ncclRecv(address(wanted[place]), wanted[place].count, type, place, ranks.communicator,
                     ranks.stream));
    }
  });
  *work = finish(ranks);
}

void Lender::is_done(std::uint64_t work, std::uint32_t* done) {
  const cudaError_t result = cudaEventQuery(works_.at(work).get());
  if (result != cudaErrorNotReady) check(result);
  *done = result == cudaSuccess ? 1 : 0;
}

void Lender::wait(std::uint64_t work) {
  check(cudaStreamWaitEvent(stream_, works_.at(work).get()));
  works_.erase(work);
}

void Lender::any(std::uint8_t* flags, std::uint64_t count) {
  std::vector<std::uint8_t> all(count * ranks_);
  gather_from_hosts(flags, count, all.data());
  for (std::size_t at = 0; at < all.size(); ++at) flags[at % count] |= all[at];
}

Lender::Memory Lender::take_memory(std::size_t bytes) const {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, std::max<std::size_t>(bytes, 1), stream_));
  return {static_cast<std::byte*>(memory),
          [stream = stream_](std::byte* used) { cudaFreeAsync(used, stream); }};
}

// A host far ahead of its GPU would never find a reduction done, and so free no gradients.
void Lender::keep_pace(const sk_span& reduced) {
  if (std::exchange(last_reduced_, reduced.buffer) == reduced.buffer) return;
  if (last_reduction_) check(cudaEventSynchronize(last_reduction_.get()));
  last_reduction_ = record(stream_);
}

const Lender::Group& Lender::join(std::uint64_t group, const char* collective) const {
  const Group& ranks = groups_.at(group - 1);
  gates_.pass(ranks.gate, collective);
  check(cudaStreamWaitEvent(ranks.stream, record(stream_).get()));
  return ranks;
}

std::uint64_t Lender::finish(const Group& group) {
  works_[++works_started_] = record(group.stream);
  return works_started_;
}

}  // namespace shardkeep::nccl
