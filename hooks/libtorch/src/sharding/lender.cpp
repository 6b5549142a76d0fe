#include "sharding/lender.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "calls.h"
#include "shardkeep/abi.hpp"

namespace shardkeep::detail {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
constexpr int kLargestCode = 127;

// Each live model has a set of groups of its own, since ranks that skip units interleave the
// collectives of two models differently. A set goes to a later model once no rank uses it.
struct ClaimedSets {
  std::mutex mutex;
  std::multiset<int> numbers;
};

ClaimedSets& claimed_sets() {
  static auto* const all = new ClaimedSets;  // a static model may be destroyed after it
  return *all;
}

bool is_gloo(const Group& group) { return group->getBackendName() == "gloo"; }

void shift_version(const at::Tensor& tensor, int by) {
  c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
  counter.set_version(std::int64_t{counter.current_version()} + by);
}

at::Tensor map_tensor(at::ScalarType dtype, std::int64_t count) {
  const std::size_t size = count * at::elementSize(dtype);
  const std::size_t mapped = size + kHugePage;
  void* memory =
      ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error(c10::str("there is no memory for ", size, " more bytes"));
  void* start = memory;
  std::size_t room = mapped;
  std::align(kHugePage, size, start, room);
  // Faulting freed memory in again is much of a gather's time. Only whole huge pages are asked
  // for, since a part of one would cost all of it.
  ::madvise(start, size - size % kHugePage, MADV_HUGEPAGE);
  return at::from_blob(
      start, {count}, [=](void*) { ::munmap(memory, mapped); }, dtype);
}

c10::intrusive_ptr<c10d::Work> start_broadcast(const Group& group, at::Tensor tensor, int root) {
  std::vector<at::Tensor> tensors{std::move(tensor)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return group->broadcast(tensors, options);
}

c10::intrusive_ptr<c10d::Work> start_all_reduce(const Group& group, at::Tensor tensor,
                                                const c10d::ReduceOp& operation) {
  std::vector<at::Tensor> tensors{std::move(tensor)};
  c10d::AllreduceOptions options;
  options.reduceOp = operation;
  return group->allreduce(tensors, options);
}

// Empty means equal parts.
std::vector<std::int64_t> counts_in(const std::int64_t* counts, const Group& group) {
  return {counts, counts != nullptr ? counts + group->getSize() : nullptr};
}

}  // namespace

void broadcast_from_first(const Group& group, const at::Tensor& tensor) {
  if (group->getSize() > 1) start_broadcast(group, bytes_of(tensor), 0)->wait();
}

void all_reduce_now(const Group& group, const at::Tensor& tensor, const c10d::ReduceOp& operation) {
  if (group->getSize() > 1) start_all_reduce(group, tensor, operation)->wait();
}

at::Tensor bytes_of(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

Lender::~Lender() {
  const std::lock_guard lock(claimed_sets().mutex);
  if (set_) claimed_sets().numbers.erase(claimed_sets().numbers.find(*set_));
}

sk_lender Lender::table() {
  auto lender = make_sized<sk_lender>();
  lender.context = this;
  lender.allocate = callback<Lender, &Lender::allocate>;
  lender.set_resident = callback<Lender, &Lender::set_resident>;
  lender.copy = callback<Lender, &Lender::copy>;
  lender.split = callback<Lender, &Lender::split>;
  lender.all_reduce = callback<Lender, &Lender::all_reduce>;
  lender.all_gather = callback<Lender, &Lender::all_gather>;
  lender.reduce_scatter = callback<Lender, &Lender::reduce_scatter>;
  lender.is_done = callback<Lender, &Lender::is_done>;
  lender.wait = callback<Lender, &Lender::wait>;
  lender.any = callback<Lender, &Lender::any>;
  lender.broadcast = callback<Lender, &Lender::broadcast>;
  lender.reduce = callback<Lender, &Lender::reduce>;
  lender.all_gather_uneven = callback<Lender, &Lender::all_gather_uneven>;
  lender.all_to_all = callback<Lender, &Lender::all_to_all>;
  lender.scale = callback<Lender, &Lender::scale>;
  lender.add = callback<Lender, &Lender::add>;
  lender.quantize = callback<Lender, &Lender::quantize>;
  lender.dequantize = callback<Lender, &Lender::dequantize>;
  lender.locate = callback<Lender, &Lender::locate>;
  return lender;
}

at::Tensor Lender::view(const sk_span& span) const {
  return buffers_.at(span.buffer - 1).memory.narrow(0, span.offset, span.count).variable_data();
}

at::Tensor Lender::shaped(const sk_span& span, at::IntArrayRef shape) {
  // libtorch makes no view of memory that is not there.
  const bool is_freed = buffers_.at(span.buffer - 1).is_freed;
  set_resident(span.buffer, 1);
  at::Tensor result = view(span).view(shape);
  set_resident(span.buffer, is_freed ? 0 : 1);
  return result;
}

void Lender::guard(const sk_span& span, const at::Tensor& weight) {
  Buffer& buffer = buffers_.at(span.buffer - 1);
  buffer.guarded.push_back(weight);
  if (buffer.is_freed) shift_version(weight, 1);
  frees_weights_ = frees_weights_ || buffer.is_freed;
}

void Lender::hand_over_gradients(const std::vector<sk_placement>& placements) {
  std::set<std::uint64_t> fixed{0};
  for (const sk_placement& one : placements) fixed.insert({one.weights.buffer, one.masters.buffer});
  for (const sk_placement& one : placements) {
    if (fixed.contains(one.master_gradients.buffer)) continue;
    Buffer& buffer = buffers_.at(one.master_gradients.buffer - 1);
    buffer.handed_count = buffer.memory.numel();
  }
}

bool Lender::has(const sk_span& span, const at::Tensor& tensor) const {
  return tensor.is_alias_of(buffers_.at(span.buffer - 1).memory);
}

void Lender::connect() {
  if (groups_.size() == shapes_.size()) return;
  if (!set_) {
    std::unique_lock lock(claimed_sets().mutex);
    std::multiset<int>& claimed = claimed_sets().numbers;
    const at::Tensor free_from = at::full({1}, claimed.empty() ? 0 : *claimed.rbegin() + 1,
                                          at::dtype(at::kInt).device(world_->device()));
    lock.unlock();
    // This also shows a keeper where a rank waits, which the making of a group would not.
    all_reduce_now(world_->group(), free_from, c10d::ReduceOp::MAX);
    lock.lock();
    set_ = *claimed.insert(free_from.item<int>());
  }
  while (groups_.size() < shapes_.size()) {
    const auto [size, stride] = shapes_[groups_.size()];
    groups_.push_back(world_->split(size, stride, c10::str("model ", *set_, ".", groups_.size())));
  }
}

const Group& Lender::group_at(std::uint64_t group) {
  connect();
  return groups_.at(group - 1);
}

void Lender::allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer) {
  buffers_.emplace_back().memory = make_memory(dtype_named(dtype), count);
  *buffer = buffers_.size();
}

void Lender::set_resident(std::uint64_t buffer, std::uint32_t resident) {
  auto& [memory, guarded, is_freed, handed_count] = buffers_.at(buffer - 1);
  if (std::exchange(is_freed, resident == 0) == (resident == 0)) return;
  if (handed_count) {
    memory = is_freed ? memory.new_empty({0}) : make_memory(memory.scalar_type(), *handed_count);
  } else if (memory.is_cuda()) {
    // The caching allocator lends it to the next unit with no wait.
    const c10::DeviceGuard on_its_device(memory.device());
    const c10::Storage& storage = memory.storage();
    const std::size_t bytes = is_freed ? 0 : memory.nbytes();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  } else if (is_freed) {
    ::madvise(memory.data_ptr(), memory.nbytes(), MADV_DONTNEED);
  }
  for (const at::Tensor& weight : guarded) shift_version(weight, is_freed ? 1 : -1);
}

void Lender::copy(const sk_span* to, const sk_span* from) {
  from != nullptr ? view(*to).copy_(view(*from)) : view(*to).zero_();
}

void Lender::scale(const sk_span* span, double factor) { view(*span).mul_(factor); }

// Between two narrow tensors, libtorch would round the factor too.
void Lender::add(const sk_span* to, const sk_span* from, double factor) {
  const at::Tensor added = view(*from);
  view(*to).add_(added.to(at::promote_types(added.scalar_type(), at::kFloat)), factor);
}

void Lender::quantize(const sk_span* codes, const sk_span* scales, const sk_span* from) {
  if (scales->count == 0) return;
  const at::Tensor blocks = view(*from).view({scales->count, -1}).to(at::kFloat);
  const at::Tensor found = view(*scales).copy_(blocks.abs().amax(1)).div_(kLargestCode);
  const at::Tensor steps = (blocks / found.unsqueeze(1)).round_().nan_to_num_(0);
  view(*codes).copy_(steps.clamp_(-kLargestCode, kLargestCode).view(-1));
}

// Every float holds the codes exactly, so this takes no second copy.
void Lender::dequantize(const sk_span* to, const sk_span* codes, const sk_span* scales) {
  if (scales->count == 0) return;
  view(*to).copy_(view(*codes)).view({scales->count, -1}).mul_(view(*scales).unsqueeze(1));
}

void Lender::locate(const sk_span* span, void** data, std::uint32_t* device) {
  const at::Tensor located = view(*span);
  *data = located.data_ptr();
  *device = device_number(located);
}

void Lender::split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group) {
  world_->check_split(static_cast<int>(size), static_cast<int>(stride));
  shapes_.emplace_back(size, stride);
  *group = shapes_.size();
}

void Lender::all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work) {
  start(work).parts = {start_all_reduce(group_at(group), view(*summed), c10d::ReduceOp::SUM)};
}

void Lender::all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work) {
  const Group& ranks = group_at(group);
  at::Tensor parts = bytes_of(view(*whole));
  const std::int64_t run = parts.numel() / ranks->getSize();
  Work& started = start(work);
  if (!is_gloo(ranks)) {
    at::Tensor own = parts.narrow(0, ranks->getRank() * run, run);
    return started.parts.push_back(ranks->_allgather_base(parts, own));
  }
  // Gloo's own goes through a temporary of the whole size.
  for (int place = 0; place < ranks->getSize(); ++place) {
    started.parts.push_back(start_broadcast(ranks, parts.narrow(0, place * run, run), place));
  }
}

void Lender::reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                            std::uint64_t* work) {
  const Group& ranks = group_at(group);
  keep_pace(*whole);
  if (!is_gloo(ranks)) {
    at::Tensor result = view(*part);
    at::Tensor given = view(*whole);
    return start(work).parts.push_back(ranks->_reduce_scatter_base(result, given));
  }
  // Gloo's own is an all-reduce, with twice the traffic. A rank's own part needs no sending.
  const int size = ranks->getSize();
  const int place = ranks->getRank();
  const at::Tensor given = view(*whole).view({size, part->count});
  const at::Tensor received =
      make_memory(given.scalar_type(), (size - 1) * part->count).view({size - 1, part->count});
  Work& started = start(work);
  for (int shift = 1; shift < size; ++shift) {
    std::vector<std::int64_t> sent(size);
    std::vector<std::int64_t> wanted(size);
    sent[(place + shift) % size] = wanted[(place + size - shift) % size] = part->count;
    at::Tensor incoming = received[shift - 1];
    at::Tensor outgoing = given[(place + shift) % size];
    started.parts.push_back(ranks->alltoall_base(incoming, outgoing, wanted, sent));
  }
  started.then = [=, result = view(*part)]() mutable {
    size > 1 ? at::add_out(result, given[place], received[0]) : result.copy_(given[0]);
    for (int other = 1; other < size - 1; ++other) result.add_(received[other]);
  };
}

void Lender::broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root,
                       std::uint64_t* work) {
  const Group& ranks = group_at(group);
  Work& started = start(work);
  if (span->count == 0) return;
  started.parts = {start_broadcast(ranks, bytes_of(view(*span)), static_cast<int>(root))};
}

void Lender::reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root,
                    std::uint64_t* work) {
  const Group& ranks = group_at(group);
  keep_pace(*summed);
  std::vector<at::Tensor> tensors{view(*summed)};
  c10d::ReduceOptions options;
  options.rootRank = root;
  Work& started = start(work);
  if (summed->count > 0) started.parts = {ranks->reduce(tensors, options)};
}

void Lender::all_gather_uneven(std::uint64_t group, const sk_span* whole,
                               const std::int64_t* counts, std::uint64_t* work) {
  const Group& ranks = group_at(group);
  const std::vector<at::Tensor> parts = view(*whole).split_with_sizes(counts_in(counts, ranks));
  Work& started = start(work);
  for (int place = 0; place < ranks->getSize(); ++place) {
    if (counts[place] > 0)
      started.parts.push_back(start_broadcast(ranks, bytes_of(parts[place]), place));
  }
}

void Lender::all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                        const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work) {
  const Group& ranks = group_at(group);
  keep_pace(*from);
  at::Tensor incoming = view(*to);
  at::Tensor outgoing = view(*from);
  std::vector<std::int64_t> wanted = counts_in(to_counts, ranks);
  std::vector<std::int64_t> sent = counts_in(from_counts, ranks);
  start(work).parts = {ranks->alltoall_base(incoming, outgoing, wanted, sent)};
}

void Lender::is_done(std::uint64_t work, std::uint32_t* done) {
  const auto& parts = works_.at(work).parts;
  *done = std::all_of(parts.begin(), parts.end(), [](auto& part) { return part->isCompleted(); });
}

void Lender::wait(std::uint64_t work) {
  const Work waited = std::move(works_.at(work));
  works_.erase(work);
  for (const auto& part : waited.parts) part->wait();
  if (waited.then) waited.then();
}

void Lender::any(std::uint8_t* flags, std::uint64_t count) {
  const at::Tensor tensor = at::from_blob(flags, {static_cast<std::int64_t>(count)}, at::kByte);
  const at::Tensor joined = tensor.to(world_->device());
  all_reduce_now(world_->group(), joined, c10d::ReduceOp::MAX);
  tensor.copy_(joined);
}

at::Tensor Lender::make_memory(at::ScalarType dtype, std::int64_t count) const {
  const c10::InferenceMode ordinary(false);
  if (world_->device().is_cpu()) return map_tensor(dtype, count);
  return at::zeros({count}, at::dtype(dtype).device(world_->device()));
}

// A host far ahead of its GPU would never find a reduction done, and so free no gradients.
void Lender::keep_pace(const sk_span& reduced) {
  if (!world_->device().is_cuda()) return;
  if (std::exchange(last_reduced_, reduced.buffer) == reduced.buffer) return;
  if (last_reduction_) last_reduction_->synchronize();
  last_reduction_.emplace(at::kCUDA).record(
      c10::impl::VirtualGuardImpl(at::kCUDA).getStream(world_->device()));
}

Lender::Work& Lender::start(std::uint64_t* number) { return works_[*number = ++works_started_]; }

}  // namespace shardkeep::detail
