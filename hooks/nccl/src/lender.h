// shardkeep/lender.h documents what is lent. A failure throws a std::runtime_error.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "elementwise.h"
#include "gates.h"
#include "shardkeep/lender.h"

namespace shardkeep::nccl {

class Lender {
 public:
  Lender(ncclComm_t world, cudaStream_t stream);
  ~Lender();
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  void use_gates(sk_keeper* keeper, const char* name, double seconds);
  std::byte* address(const sk_span& span) const;
  void gather_from_hosts(const void* mine, std::uint64_t bytes, void* all);

  void allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer);
  void set_resident(std::uint64_t buffer, std::uint32_t resident);
  void copy(const sk_span* to, const sk_span* from);
  void split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group);
  void all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work);
  void all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work);
  void reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                      std::uint64_t* work);
  void is_done(std::uint64_t work, std::uint32_t* done);
  void wait(std::uint64_t work);
  void any(std::uint8_t* flags, std::uint64_t count);
  void broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root, std::uint64_t* work);
  void reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root, std::uint64_t* work);
  void all_gather_uneven(std::uint64_t group, const sk_span* whole, const std::int64_t* counts,
                         std::uint64_t* work);
  void all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                  const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work);
  void scale(const sk_span* span, double factor);
  void add(const sk_span* to, const sk_span* from, double factor);
  void quantize(const sk_span* codes, const sk_span* scales, const sk_span* from);
  void dequantize(const sk_span* to, const sk_span* codes, const sk_span* scales);
  void locate(const sk_span* span, void** data, std::uint32_t* device);

 private:
  using Event = std::shared_ptr<CUevent_st>;
  using Memory = std::shared_ptr<std::byte>;  // freed in the order of the trainer's stream

  struct Buffer {
    ncclDataType_t type;
    std::size_t width;
    std::size_t bytes;
    Memory memory;
  };
  struct Group {
    ncclComm_t communicator = nullptr;
    cudaStream_t stream = nullptr;
    std::int64_t size = 0;
    std::int64_t place = 0;
    sk_gate* gate = nullptr;
  };

  Memory take_memory(std::size_t bytes) const;
  const Buffer& buffer_of(const sk_span& span) const { return buffers_.at(span.buffer - 1); }
  Numbers numbers_of(const sk_span& span) const { return {address(span), buffer_of(span).type}; }
  void keep_pace(const sk_span& reduced);
  // The group, past its gate, and with a stream that now follows the trainer's. A lender cannot
  // tell where a pass begins, so each collective stops there. That waits for ranks, but for no GPU.
  const Group& join(std::uint64_t group, const char* collective) const;
  std::uint64_t finish(const Group& group);

  ncclComm_t world_;
  cudaStream_t stream_;
  int rank_ = 0;
  int ranks_ = 1;
  Gates gates_;
  sk_gate* world_gate_ = nullptr;
  std::vector<Buffer> buffers_;
  std::vector<Group> groups_;
  std::map<std::uint64_t, Event> works_;
  std::uint64_t works_started_ = 0;
  Event last_reduction_;
  std::uint64_t last_reduced_ = 0;  // a buffer
};

}  // namespace shardkeep::nccl
