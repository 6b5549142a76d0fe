/* For a strategy in C that shards. A rank then holds a flat range of each tensor, and a plan takes
 * only boxes. */
#ifndef FLAT_RANGE_H
#define FLAT_RANGE_H

#include <shardkeep/plugin.h>

/* Adds all that the rank holds of `tensor`, which is the one at `index`. */
static inline void add_held(const sk_host* host, sk_plan* plan, uint64_t index,
                            const sk_tensor* tensor) {
  if (!(tensor->flags & SK_TENSOR_FLAT)) {
    host->add_piece(plan, index, tensor->offsets, tensor->sizes);
    return;
  }
  const int64_t end = tensor->flat_begin + tensor->flat_count;
  for (int64_t begin = tensor->flat_begin; begin < end;) {
    /* The largest box that starts here. It spans a dimension only if it fills all later ones. */
    int64_t offsets[64], sizes[64], rest = begin, volume = 1;
    int is_full = 1;
    for (uint32_t d = tensor->ndim; d-- > 0; rest /= tensor->shape[d]) {
      offsets[d] = rest % tensor->shape[d];
      const int64_t left = tensor->shape[d] - offsets[d], fitting = (end - begin) / volume;
      sizes[d] = !is_full ? 1 : left < fitting ? left : fitting;
      is_full = is_full && sizes[d] == tensor->shape[d];
      volume *= sizes[d];
    }
    host->add_piece(plan, index, offsets, sizes);
    begin += volume;
  }
}

#endif
