/* The ABI of libshardkeep for a trainer that has a strategy shard its model. The trainer describes
 * the model, binds its tensors to the placements that come back, and reports what autograd does.
 * Calls on one sharding come one at a time, on any thread.
 */
#ifndef SHARDKEEP_SHARDING_H
#define SHARDKEEP_SHARDING_H

#include "shardkeep/lender.h"
#include "shardkeep/trainer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sk_sharding sk_sharding;

enum {
  SK_MODULE_CHOSEN = 1,     /* the script wants it as a unit */
  SK_MODULE_NO_FORWARD = 2, /* the trainer would not see it run, so it is never one */
  SK_MODULE_SUGGESTED = 4   /* it is one if neither the script nor the configuration chooses */
};

/* The root comes first, and each module before those in it. */
typedef struct sk_module {
  uint32_t struct_size;
  uint32_t flags; /* SK_MODULE_* */
  const char* class_name;
  uint64_t parent;
} sk_module;

enum { SK_PARAMETER_TRAINABLE = 1, SK_PARAMETER_KEEPS_DTYPE = 2 };

typedef struct sk_parameter {
  uint32_t struct_size;
  uint32_t flags; /* SK_PARAMETER_* */
  const char* name;
  const char* dtype;
  int64_t elements;
  uint64_t module; /* of a tied one, the innermost that holds all who have it */
  /* Optional: where its values are now, by which a tie that sharding would part is refused. Since
   * ABI 1.1. */
  const void* data;
  const int64_t* shape; /* likewise optional; without it, a strategy sees one dimension */
  uint32_t ndim;
  uint32_t reserved;
} sk_parameter;

enum {
  /* The trainer calls sk_sharding_finish_step, follows the placements' flags and `averaged_ranks`,
   * and tracks the strategy's state. Without this, a strategy that needs any of that is refused.
   * Since ABI 1.1. */
  SK_MODEL_TRACKS_STRATEGY = 1
};

typedef struct sk_model {
  uint32_t struct_size;
  uint32_t flags; /* SK_MODEL_* */
  const sk_module* modules;
  uint64_t module_count;
  const sk_parameter* parameters;
  uint64_t parameter_count;
  /* With no chosen module and no size, the configuration chooses. */
  int64_t unit_size;         /* a module with so many elements of its own becomes a unit */
  const char* compute_dtype; /* NULL: as configured */
} sk_model;

/* Since ABI 1.1. */
enum {
  /* A rank's masters are all of the parameter or none, so give them to the optimizer in their
   * shape. Each owner's optimizer state is sharded state that it holds whole. */
  SK_PLACEMENT_KEEPS_SHAPE = 1,
  /* Describe the masters and their optimizer state as sharded, with SK_TENSOR_REPLICAS_DIFFER, also
   * if they are whole. */
  SK_PLACEMENT_REPLICAS_DIFFER = 2
};

/* Where one parameter lives. */
typedef struct sk_placement {
  uint32_t struct_size;
  uint32_t is_whole;        /* every rank has all of its masters */
  uint64_t unit;            /* the module that it is gathered for */
  sk_span weights;          /* whole, for forward and backward */
  sk_span gradients;        /* whole: the trainer puts each gradient here, divided by the ranks */
  sk_span masters;          /* this rank's part, which it fills at first and its optimizer steps */
  sk_span master_gradients; /* their mean gradient, after a backward that synchronizes */
  int64_t flat_begin;       /* of the masters, in the parameter */
  uint32_t replica;         /* as in sk_tensor */
  uint32_t replicas;
  uint32_t flags; /* SK_PLACEMENT_*, since ABI 1.1 */
  /* Likewise: the ranks that gradients are divided by. That is all, unless replicas differ. */
  uint32_t averaged_ranks;
} sk_placement;

/* All ranks. Uses the named strategy, or full_shard. The lender's table is copied. The sharding may
 * outlive the keeper. */
SK_EXPORT sk_error* sk_keeper_shard(sk_keeper* keeper, const sk_model* model,
                                    const sk_lender* lender, sk_sharding** sharding);
/* The strategy that the configuration names, or NULL. Valid as long as the keeper. */
SK_EXPORT const char* sk_keeper_strategy(const sk_keeper* keeper);
SK_EXPORT void sk_sharding_destroy(sk_sharding* sharding);

/* Both are valid as long as the sharding. Track the masters under this distributed type. */
SK_EXPORT const char* sk_sharding_type(const sk_sharding* sharding);
SK_EXPORT const sk_placement* sk_sharding_placement(const sk_sharding* sharding,
                                                    uint64_t parameter);

/* The root is always a unit. If every placement is whole, report only the root's events: they then
 * stand for all units. */
enum {
  SK_FORWARD_RECORDS = 1,        /* autograd records it */
  SK_FORWARD_INPUT_GRADIENTS = 2 /* sk_sharding_end_backward will be called for this call */
};
/* Between these two the unit's weights are valid. Also for a forward that a backward repeats. */
SK_EXPORT sk_error* sk_sharding_begin_forward(sk_sharding* sharding, uint64_t unit, uint32_t flags);
SK_EXPORT sk_error* sk_sharding_end_forward(sk_sharding* sharding, uint64_t unit);

enum {
  /* Otherwise it only adds to this rank's gradients. The first call of a backward decides. */
  SK_BACKWARD_SYNCHRONIZES = 1,
  /* Another backward has ended since the forward that made this output. */
  SK_BACKWARD_OF_OLD_FORWARD = 2,
  /* It goes through the calls from the last to the first, as torch's autograd does. So a unit that
   * it has passed over is not in this rank's loss. Since ABI 1.1. */
  SK_BACKWARD_IN_REVERSE = 4
};
/* When a gradient reaches an output of the unit. */
SK_EXPORT sk_error* sk_sharding_begin_backward(sk_sharding* sharding, uint64_t unit,
                                               uint32_t flags);
/* Before the trainer writes a gradient, or a part of one. It adds to what is there if `adds` is
 * set. */
SK_EXPORT sk_error* sk_sharding_begin_gradient(sk_sharding* sharding, uint64_t parameter,
                                               uint32_t* adds);
/* After the last part, if the trainer can tell, so that the reduction may start early. */
SK_EXPORT sk_error* sk_sharding_end_gradient(sk_sharding* sharding, uint64_t parameter);
/* When autograd is through with one call, unless its forward is an old one. */
SK_EXPORT sk_error* sk_sharding_end_backward(sk_sharding* sharding, uint64_t unit);
/* When the whole backward is over. Sets a byte of `used` for each parameter that now has master
 * gradients, since some rank has used it. NULL instead gives up a backward that failed. */
SK_EXPORT sk_error* sk_sharding_finish_backward(sk_sharding* sharding, uint8_t* used);
/* Drops what backwards that did not synchronize have added up. */
SK_EXPORT sk_error* sk_sharding_discard_gradient(sk_sharding* sharding, uint64_t parameter);
/* Whether it has gradients that no backward has synchronized. */
SK_EXPORT uint32_t sk_sharding_is_accumulating(const sk_sharding* sharding);

/* What the calls so far amount to, so that a trainer need keep no count of its own. Since ABI 1.1.
 */
typedef struct sk_activity {
  uint32_t struct_size;
  uint32_t in_backward; /* from its first sk_sharding_begin_backward until it is finished */
  uint64_t backwards;   /* that are finished. An output is old once this has moved. */
  uint64_t forwards;    /* of any unit, that have begun outside a backward and not ended */
  uint64_t of_unit;     /* forwards of the given one that have not ended, also in a backward */
} sk_activity;
SK_EXPORT sk_error* sk_sharding_activity(sk_sharding* sharding, uint64_t unit,
                                         sk_activity* activity);

/* Around an optimizer's step. Call the second also after any other change of the masters. */
SK_EXPORT sk_error* sk_sharding_begin_step(sk_sharding* sharding);
SK_EXPORT sk_error* sk_sharding_end_step(sk_sharding* sharding);

/* Since ABI 1.1. In place of sk_sharding_end_step, after an optimizer has stepped these parameters
 * and before sk_keeper_end_step. NULL means all. A training step is over once all that are known to
 * have an optimizer are stepped. Then the strategy may change the masters, and may free the spans
 * of gradients until the next backward, so ask for their addresses anew. */
SK_EXPORT sk_error* sk_sharding_finish_step(sk_sharding* sharding, const uint64_t* parameters,
                                            uint64_t count);
/* For a model with several optimizers: says before the first step that these have one. */
SK_EXPORT sk_error* sk_sharding_expect_steps(sk_sharding* sharding, const uint64_t* parameters,
                                             uint64_t count);

/* Since ABI 1.1. If the strategy has state, track an object named "@strategy:" and the model's
 * name, and pass what you are asked of it on to the next three. For a further sharding in the same
 * model, put a number before the colon. */
SK_EXPORT uint32_t sk_sharding_has_state(const sk_sharding* sharding);
/* From sk_trainer.describe, and so on any thread, beside the other calls. */
SK_EXPORT sk_error* sk_sharding_describe_state(const sk_sharding* sharding, const char* name,
                                               uint32_t parts, sk_state* state);
/* From a load's `prepare` and `finish`. */
SK_EXPORT sk_error* sk_sharding_prepare_state(sk_sharding* sharding, const sk_object* offered,
                                              sk_state* destinations);
SK_EXPORT sk_error* sk_sharding_restore_state(sk_sharding* sharding);

#ifdef __cplusplus
}
#endif

#endif
