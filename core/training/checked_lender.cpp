#include "training/checked_lender.h"

#include <algorithm>
#include <utility>

#include "shardkeep/abi.hpp"
#include "shardkeep/box.hpp"
#include "training/units.h"

namespace shardkeep {
namespace {

Error missing_entry() {
  return {SK_ERROR_TRAINER,
          "it needs more of the lender than this trainer has; build the trainer against ABI 1.1"};
}

// Returns the count of that place.
std::int64_t check_parts(const sk_span& whole, const std::int64_t* counts, std::uint32_t size,
                         std::uint32_t place, const char* use) {
  std::int64_t left = counts != nullptr ? whole.count : whole.count % size;
  for (std::uint32_t i = 0; counts != nullptr && i < size && left >= 0; ++i) {
    left = counts[i] < 0 ? -1 : left - counts[i];
  }
  if (left == 0) return counts != nullptr ? counts[place] : whole.count / size;
  throw Error(SK_ERROR_PLUGIN, "{} has {} elements, which its {} parts do not add up to", use,
              whole.count, size);
}

}  // namespace

bool overlap(const sk_span& a, const sk_span& b) {
  return a.buffer == b.buffer &&
         std::max(a.offset, b.offset) < std::min(a.offset + a.count, b.offset + b.count);
}

template <auto kEntry, auto kCheck, typename... Arguments>
sk_error* CheckedLender::lend(void* context, Arguments... arguments) {
  auto& self = *static_cast<CheckedLender*>(context);
  sk_error* misuse = catch_errors([&] {
    if (self.lent_.*kEntry == nullptr) throw missing_entry();
    if constexpr (!std::is_null_pointer_v<decltype(kCheck)>) (self.*kCheck)(arguments...);
  });
  if (misuse == nullptr) return (self.lent_.*kEntry)(self.lent_.context, arguments...);
  if (self.on_misuse_) self.on_misuse_(Error(misuse->code, "{}", misuse->message));
  return misuse;
}

template <auto kEntry, auto kCheck, typename... Arguments>
sk_error* CheckedLender::lend_collective(void* context, Arguments... arguments) {
  ++static_cast<CheckedLender*>(context)->collectives_;
  return lend<kEntry, kCheck>(context, arguments...);
}

CheckedLender::CheckedLender(const sk_lender& lent, int rank, OnMisuse on_misuse)
    : lent_(lent), rank_(rank), on_misuse_(std::move(on_misuse)), table_(make_sized<sk_lender>()) {
  using Self = CheckedLender;
  table_.context = this;
  table_.allocate = allocate;
  table_.set_resident = lend<&sk_lender::set_resident, &Self::note_residence>;
  table_.copy = lend<&sk_lender::copy>;
  table_.split = split;
  table_.all_reduce = lend_collective<&sk_lender::all_reduce>;
  table_.all_gather = lend_collective<&sk_lender::all_gather>;
  table_.reduce_scatter = lend_collective<&sk_lender::reduce_scatter>;
  table_.is_done = lend<&sk_lender::is_done>;
  table_.wait = lend<&sk_lender::wait>;
  table_.any = lend<&sk_lender::any>;
  table_.broadcast = lend_collective<&sk_lender::broadcast, &Self::check_rooted>;
  table_.reduce = lend_collective<&sk_lender::reduce, &Self::check_rooted>;
  table_.all_gather_uneven = lend_collective<&sk_lender::all_gather_uneven, &Self::check_uneven>;
  table_.all_to_all = lend_collective<&sk_lender::all_to_all, &Self::check_exchange>;
  table_.scale = lend<&sk_lender::scale, &Self::check_scale>;
  table_.add = lend<&sk_lender::add, &Self::check_add>;
  table_.quantize = lend<&sk_lender::quantize, &Self::check_quantize>;
  table_.dequantize = lend<&sk_lender::dequantize, &Self::check_dequantize>;
}

CheckedLender::Place CheckedLender::pin(const sk_span& span, const std::string& use) {
  Place place{dtype_of(&span, use)};
  if (lent_.locate == nullptr) throw missing_entry();
  throw_if_failed(lent_.locate(lent_.context, &span, &place.data, &place.device));
  buffers_.at(span.buffer).is_pinned = true;
  return place;
}

sk_error* CheckedLender::allocate(void* context, const char* dtype, std::int64_t count,
                                  std::uint64_t* buffer) {
  if (sk_error* error = lend<&sk_lender::allocate>(context, dtype, count, buffer)) return error;
  return catch_errors([&] {
    static_cast<CheckedLender*>(context)->buffers_[*buffer] = {dtype, count};
  });
}

sk_error* CheckedLender::split(void* context, std::uint32_t size, std::uint32_t stride,
                               std::uint64_t* group) {
  if (sk_error* error = lend<&sk_lender::split>(context, size, stride, group)) return error;
  auto& self = *static_cast<CheckedLender*>(context);
  return catch_errors([&] { self.groups_[*group] = {size, self.rank_ / stride % size}; });
}

void CheckedLender::note_residence(std::uint64_t buffer, std::uint32_t resident) {
  const auto found = buffers_.find(buffer);
  if (found == buffers_.end()) return;
  if (resident == 0 && found->second.is_pinned) {
    throw Error(SK_ERROR_PLUGIN, "it frees buffer {}, which has state of its own", buffer);
  }
  found->second.is_resident = resident != 0;
}

void CheckedLender::check_rooted(std::uint64_t group, const sk_span* span, std::uint32_t root,
                                 std::uint64_t* /*work*/) {
  dtype_of(span, "the span of a broadcast or a reduce");
  if (root < group_at(group).size) return;
  throw Error(SK_ERROR_PLUGIN, "the root {} is no place in a group of {}", root,
              group_at(group).size);
}

void CheckedLender::check_uneven(std::uint64_t group, const sk_span* whole,
                                 const std::int64_t* counts, std::uint64_t* /*work*/) {
  const char* use = "the span of an all_gather_uneven";
  dtype_of(whole, use);
  if (counts == nullptr) throw Error(SK_ERROR_PLUGIN, "{} has no counts", use);
  check_parts(*whole, counts, group_at(group).size, 0, use);
}

void CheckedLender::check_exchange(std::uint64_t group, const sk_span* to,
                                   const std::int64_t* to_counts, const sk_span* from,
                                   const std::int64_t* from_counts, std::uint64_t* /*work*/) {
  const char* target = "the target of an all_to_all";
  const char* source = "the source of an all_to_all";
  if (dtype_of(to, target) != dtype_of(from, source) || overlap(*to, *from)) {
    throw Error(SK_ERROR_PLUGIN, "{} overlaps its source, or has another dtype", target);
  }
  const auto [size, place] = group_at(group);
  const std::int64_t sent = check_parts(*from, from_counts, size, place, source);
  const std::int64_t wanted = check_parts(*to, to_counts, size, place, target);
  if (sent == wanted) return;
  throw Error(SK_ERROR_PLUGIN, "in an all_to_all it sends itself {} elements, and expects {}", sent,
              wanted);
}

void CheckedLender::check_scale(const sk_span* span, double /*factor*/) {
  check_floats(span, "the span that it scales");
}

void CheckedLender::check_add(const sk_span* to, const sk_span* from, double /*factor*/) {
  check_floats(to, "the target of an addition");
  check_floats(from, "the source of an addition");
  if (to->count == from->count && !overlap(*to, *from)) return;
  throw Error(SK_ERROR_PLUGIN, "it adds {} elements to {}, which must be as many and lie apart",
              from->count, to->count);
}

void CheckedLender::check_quantize(const sk_span* codes, const sk_span* scales,
                                   const sk_span* numbers) {
  check_floats(numbers, "the span of quantized numbers");
  const std::string& of_codes = dtype_of(codes, "the span of codes");
  const std::string& of_scales = dtype_of(scales, "the span of scales");
  const bool has_blocks = scales->count == 0
                              ? codes->count == 0
                              : codes->count > 0 && codes->count % scales->count == 0;
  if (of_codes == "I8" && of_scales == "F32" && codes->count == numbers->count && has_blocks &&
      !overlap(*scales, *numbers)) {
    return;
  }
  throw Error(SK_ERROR_PLUGIN,
              "{} numbers need as many codes of I8, and apart from them a scale of F32 for each "
              "equal block, not {} {} and {} {}",
              numbers->count, codes->count, of_codes, scales->count, of_scales);
}

void CheckedLender::check_dequantize(const sk_span* numbers, const sk_span* codes,
                                     const sk_span* scales) {
  check_quantize(codes, scales, numbers);
}

const std::string& CheckedLender::dtype_of(const sk_span* span, const std::string& use) const {
  if (span == nullptr || !buffers_.contains(span->buffer)) {
    throw Error(SK_ERROR_PLUGIN, "{} is in no buffer", use);
  }
  const Buffer& buffer = buffers_.at(span->buffer);
  if (!contains(Box::whole({buffer.count}), {{span->offset}, {span->count}})) {
    throw Error(SK_ERROR_PLUGIN, "{} is out of range: {} elements from {} on, in a buffer of {}",
                use, span->count, span->offset, buffer.count);
  }
  if (buffer.is_resident) return buffer.dtype;
  throw Error(SK_ERROR_PLUGIN, "{} is in buffer {}, which is not resident", use, span->buffer);
}

void CheckedLender::check_floats(const sk_span* span, const std::string& use) const {
  const std::string& dtype = dtype_of(span, use);
  if (!is_float(dtype)) throw Error(SK_ERROR_PLUGIN, "{} is {}, which is no float", use, dtype);
}

const CheckedLender::Group& CheckedLender::group_at(std::uint64_t group) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) throw Error(SK_ERROR_PLUGIN, "no split has given group {}", group);
  return found->second;
}

}  // namespace shardkeep
