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
} sk_lender;

#endif
