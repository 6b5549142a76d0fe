/* The memory and collectives that a trainer lends to a strategy that shards its training. A
 * strategy never sees an address, so the same one serves any device.
 */
#ifndef SHARDKEEP_LENDER_H
#define SHARDKEEP_LENDER_H

#include "shardkeep/types.h"

/* A run of a buffer's elements. It never grows, so it has no size. */
typedef struct sk_span {
  uint64_t buffer;
  int64_t offset;
  int64_t count;
} sk_span;

/* Buffers, groups and works are numbers above 0. Buffers and groups live as long as the model. */
typedef struct sk_lender {
  uint32_t struct_size;
  uint32_t reserved;
  void* context;

  /* Zeroed and resident. `dtype` is as in sk_tensor. */
  sk_error* (*allocate)(void* context, const char* dtype, int64_t count, uint64_t* buffer);
  /* A buffer that is not resident takes no memory, and loses its values. */
  sk_error* (*set_resident)(void* context, uint64_t buffer, uint32_t resident);
  /* Converts between dtypes. With a NULL `from` it zeroes. */
  sk_error* (*copy)(void* context, const sk_span* to, const sk_span* from);

  /* All ranks, in one order. Gives this rank's group of `size` ranks that are `stride` apart, in
   * which its place is rank / stride % size. Each group orders its collectives for itself, and
   * may be of one rank. */
  sk_error* (*split)(void* context, uint32_t size, uint32_t stride, uint64_t* group);
  /* These start a collective. Its spans are the lender's until the work is waited for, once. */
  sk_error* (*all_reduce)(void* context, uint64_t group, const sk_span* summed, uint64_t* work);
  /* Each rank has filled in its own equal part of `whole`. */
  sk_error* (*all_gather)(void* context, uint64_t group, const sk_span* whole, uint64_t* work);
  /* `part` gets the sum of this rank's part of every `whole`, and may be that part. */
  sk_error* (*reduce_scatter)(void* context, uint64_t group, const sk_span* part,
                              const sk_span* whole, uint64_t* work);
  /* Whether `wait` would not depend on any other rank. */
  sk_error* (*is_done)(void* context, uint64_t work, uint32_t* done);
  sk_error* (*wait)(void* context, uint64_t work);
  /* All ranks. Sets each of the bytes, in host memory, that is set on any rank. */
  sk_error* (*any)(void* context, uint8_t* flags, uint64_t count);

  /* The rest is since ABI 1.1. If a trainer lacks one of these, a call of it gives an error.
   *
   * More collectives. A `root` is a place in the group, and `counts` has a number of elements for
   * each place, which may be 0. */
  sk_error* (*broadcast)(void* context, uint64_t group, const sk_span* span, uint32_t root,
                         uint64_t* work);
  /* The root's span gets the sum. The others' lose their values. */
  sk_error* (*reduce)(void* context, uint64_t group, const sk_span* summed, uint32_t root,
                      uint64_t* work);
  /* As all_gather, with parts of these sizes, end to end. */
  sk_error* (*all_gather_uneven)(void* context, uint64_t group, const sk_span* whole,
                                 const int64_t* counts, uint64_t* work);
  /* Sends each place its part of `from`, and puts what each has sent in its part of `to`. The two
   * have one dtype, and do not overlap. NULL for counts means equal parts. */
  sk_error* (*all_to_all)(void* context, uint64_t group, const sk_span* to,
                          const int64_t* to_counts, const sk_span* from, const int64_t* from_counts,
                          uint64_t* work);

  /* Arithmetic, on spans of F16, BF16, F32 or F64. It is done in F32 at least, and then rounded. */
  sk_error* (*scale)(void* context, const sk_span* span, double factor);
  /* Adds `factor` times `from`, which may have another dtype, and does not overlap `to`. */
  sk_error* (*add)(void* context, const sk_span* to, const sk_span* from, double factor);
  /* Cuts `from` into as many equal blocks as there are `scales`, which are F32. A block's scale is
   * its largest magnitude over 127, and each of the `codes`, which are I8, is the whole number of
   * scales nearest to its element. A block that is not finite gets a scale that is not. */
  sk_error* (*quantize)(void* context, const sk_span* codes, const sk_span* scales,
                        const sk_span* from);
  /* Each element becomes its code times its block's scale. */
  sk_error* (*dequantize)(void* context, const sk_span* to, const sk_span* codes,
                          const sk_span* scales);

  /* For core, which saves a strategy's state from there; a strategy gets NULL. Where a resident
   * span begins, and on which device, as in sk_tensor. It must not move while it stays resident. */
  sk_error* (*locate)(void* context, const sk_span* span, void** data, uint32_t* device);
} sk_lender;

#endif
