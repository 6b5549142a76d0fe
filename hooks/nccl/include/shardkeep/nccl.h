/* For a trainer in C or CUDA with a communicator of its own: lends a strategy memory on the GPU,
 * and NCCL's collectives on side streams. Calls come one at a time, with that GPU current.
 */
#ifndef SHARDKEEP_NCCL_H
#define SHARDKEEP_NCCL_H

#include <nccl.h>

#include "shardkeep/sharding.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sk_nccl sk_nccl;

/* Borrows both. `stream` is the one that the trainer queues its work on. One serves one model. */
sk_error* sk_nccl_create(ncclComm_t communicator, cudaStream_t stream, sk_nccl** nccl);
/* All ranks, after the keeper and the sharding are destroyed. */
void sk_nccl_destroy(sk_nccl* nccl);

/* What sk_trainer.all_gather must do. */
sk_error* sk_nccl_all_gather(sk_nccl* nccl, const void* mine, uint64_t bytes, void* all);

/* For sk_keeper_shard. Its buffers may be F64, F32, F16 or BF16. */
const sk_lender* sk_nccl_lender(const sk_nccl* nccl);

/* Where a placement's span is on the GPU. A buffer moves each time that it becomes resident, so ask
 * again in each forward and backward. NULL while it is freed. */
void* sk_nccl_address(const sk_nccl* nccl, const sk_span* span);

#ifdef __cplusplus
}
#endif

#endif
