/* Types that trainers and strategy plugins share.
 *
 * Rules for the whole ABI:
 * - A struct starts with its own size and only grows at the end. Zero it, then set struct_size;
 *   zero in a field that you do not know means the behaviour from before that field.
 * - The stride of an array of structs is the struct_size of its first element.
 * - Arguments are borrowed for the call. Whoever allocates, frees.
 * - A function that can fail returns NULL, or an error that the receiver owns. Its outputs are
 *   untouched on failure. No exception crosses the boundary.
 * - Strings end in NUL. Names are UTF-8; paths are the bytes that the system takes.
 */
#ifndef SHARDKEEP_TYPES_H
#define SHARDKEEP_TYPES_H

#include <stdint.h>

#define SK_ABI_MAJOR 1
#define SK_ABI_MINOR 1

#define SK_EXPORT __attribute__((visibility("default")))

/* Allocated by core only: see sk_error_create and sk_host.create_error. */
typedef struct sk_error sk_error;

enum {
  SK_ERROR_CALL = 1,        /* a wrong argument, or a call at a wrong time */
  SK_ERROR_CONFIG = 2,      /* a mistake in the configuration */
  SK_ERROR_PLUGIN = 3,      /* a plugin that is missing or broken, or a plan that is not valid */
  SK_ERROR_DAMAGED = 4,     /* a checkpoint with a missing, short or altered file */
  SK_ERROR_MISMATCH = 5,    /* a whole checkpoint that does not fit this job or this version */
  SK_ERROR_IO = 6,          /* the file system refused */
  SK_ERROR_RANKS = 7,       /* ranks disagree, or one is late or gone */
  SK_ERROR_INTERRUPTED = 8, /* the trainer ended a wait */
  SK_ERROR_TRAINER = 9,     /* a trainer's callback failed */
  SK_ERROR_INTERNAL = 10,
  SK_ERROR_PREEMPTED = 11, /* a signal came: the job is saved, and the keeper is closed */
  SK_ERROR_ABSENT = 12     /* there is no checkpoint to load */
};

/* What a tracked object is. */
enum { SK_KIND_OTHER = 0, SK_KIND_MODEL = 1, SK_KIND_OPTIMIZER = 2 };

/* How a tensor or a value is spread over the ranks. */
enum {
  /* Whole and equal on every rank. Taken from the ranks that call. */
  SK_SPREAD_REPLICATED = 0,
  /* Each rank holds a part, all or none of it. Taken from every holder. Since ABI 1.1 a rank that
   * holds none of a sharded model's tensor need not describe it, in a save or in a load. */
  SK_SPREAD_SHARDED = 1,
  /* Whole on every rank and perhaps unequal, like batch-norm statistics. One rank's stands for
   * all; a rank that differs gets its own back when the number of ranks is unchanged. */
  SK_SPREAD_LOCAL = 2,
  /* Has a meaning on its own rank only, like a random stream. */
  SK_SPREAD_PRIVATE = 3
};

enum {
  /* Expected to stay the same, so it goes in a file that later checkpoints can share. */
  SK_TENSOR_FROZEN = 1,
  /* The rank holds flat_begin and flat_count, not a box. */
  SK_TENSOR_FLAT = 2,
  /* Of a sharded tensor, in place of `replica` and `replicas`: core finds the ranks that hold this
   * same part, and fails a save if their values differ. Since ABI 1.1. */
  SK_TENSOR_FIND_REPLICAS = 4,
  /* Of a sharded tensor: its replicas may differ, so each is saved. The first stands for all,
   * except in a resume on the same layout. Since ABI 1.1. */
  SK_TENSOR_REPLICAS_DIFFER = 8
};

#define SK_HOST 0U
#define SK_CUDA_DEVICE(ordinal) ((uint32_t)(ordinal) + 1U)

/* What one rank holds of a named global tensor. Since ABI 1.1 a rank that holds several boxes of a
 * sharded one gives one of these for each, under the same name. */
typedef struct sk_tensor {
  uint32_t struct_size;
  uint32_t flags;    /* SK_TENSOR_* */
  const char* name;  /* starts with its object's name: "model/head.weight" */
  const char* dtype; /* as safetensors spells it: "F32". An element of "F4" is a packed pair. */
  /* The name of the tensor that this one is tied to. If set, only `name` is read. */
  const char* alias_of;
  uint32_t spread;        /* SK_SPREAD_* */
  uint32_t ndim;          /* at most 64 */
  const int64_t* shape;   /* of the global tensor */
  const int64_t* offsets; /* of the box held; this and `sizes` are NULL for the whole tensor */
  const int64_t* sizes;
  const int64_t* strides; /* of the box in memory, in elements; NULL for row-major */
  int64_t flat_begin;     /* a range of the global tensor's elements in row-major order */
  int64_t flat_count;
  uint32_t replica;  /* this rank's place among the ranks that hold this same part */
  uint32_t replicas; /* how many they are; 0 means 1 */
  void* data;        /* the first element held. Plugins get NULL. */
  uint32_t device;   /* of `data`: SK_HOST, or SK_CUDA_DEVICE(ordinal) */
  /* For plugins, since ABI 1.1: if core has found the replicas, a number from 1 that is the same
   * for the parts that the same ranks hold. Those ranks may list them in any order. */
  uint32_t holders;
} sk_tensor;

/* What a strategy asks of the trainer after a load, to restore its invariants. */
enum {
  SK_REPAIR_DROP_GATHERED = 1,  /* gathered copies of sharded weights are stale */
  SK_REPAIR_COPY_TO_MASTERS = 2 /* the optimizer's master weights must follow the loaded ones */
};

#endif
