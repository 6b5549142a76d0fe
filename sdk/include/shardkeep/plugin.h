/* The ABI of a strategy plugin. A plugin is a shared library that exports shardkeep_plugin_v1 and
 * never links core. It plans; core validates the plan and does all I/O. Plugins are trusted code
 * and are never unloaded.
 */
#ifndef SHARDKEEP_PLUGIN_H
#define SHARDKEEP_PLUGIN_H

#include "shardkeep/lender.h"
#include "shardkeep/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A plugin's own state, for one keeper. */
typedef struct sk_strategy sk_strategy;

/* The pieces that a hook has chosen so far. Valid during that hook. */
typedef struct sk_plan sk_plan;

/* What core lends a plugin. Valid for the life of the process. */
typedef struct sk_host {
  uint32_t struct_size;
  uint32_t abi_minor;
  sk_error* (*create_error)(uint32_t code, const char* message);
  /* Adds a box, in global coordinates, that lies in what the rank holds of tensors[tensor].
   * A box that does not fails the plan when the hook returns. */
  void (*add_piece)(sk_plan* plan, uint64_t tensor, const int64_t* offsets, const int64_t* sizes);
} sk_host;

enum {
  SK_OPTION_BOOLEAN = 1, /* in `integer` */
  SK_OPTION_INTEGER = 2,
  SK_OPTION_REAL = 3,
  SK_OPTION_STRING = 4, /* in `text` */
  SK_OPTION_JSON = 5    /* an array, table or date, as JSON in `text` */
};

/* One key of [strategy.options]. */
typedef struct sk_option {
  uint32_t struct_size;
  uint32_t type; /* SK_OPTION_* */
  const char* key;
  const char* text;
  int64_t integer;
  double real;
} sk_option;

typedef struct sk_strategy_setup {
  uint32_t struct_size;
  uint32_t rank;
  uint32_t ranks;
  uint32_t option_count;
  const sk_option* options;
} sk_strategy_setup;

/* What this rank holds of one tracked object. In a save, the replicas of a replicated tensor are
 * the ranks that may write it, and they all list such tensors in the same order. A tensor that is
 * not flat always has its offsets and sizes here. */
typedef struct sk_holdings {
  uint32_t struct_size;
  uint32_t kind; /* SK_KIND_* */
  const char* object;
  const char* distributed_type;
  const sk_tensor* tensors;
  uint64_t tensor_count;
} sk_holdings;

typedef struct sk_loaded {
  uint32_t struct_size;
  uint32_t kind; /* SK_KIND_* */
  const char* object;
  const char* distributed_type;
  uint32_t weights_only; /* 1 if a tracked optimizer was left out of the load */
  uint32_t reserved;
} sk_loaded;

/* ---- Sharding a model's training ---- */

/* A plugin's own state, for one model. */
typedef struct sk_training sk_training;

/* One parameter, as it lies in its unit. Since ABI 1.1. */
typedef struct sk_unit_parameter {
  uint32_t struct_size;
  uint32_t ndim;
  const char* name; /* in the model: "blocks.0.up.weight" */
  const int64_t* shape;
  int64_t offset; /* of its first element. There may be padding before it. */
  int64_t elements;
} sk_unit_parameter;

enum {
  SK_UNIT_TRAINABLE = 1,
  /* Others run within it, so its backward begins out of turn. Keep its weights until then. */
  SK_UNIT_ENCLOSES = 2
};

/* Parameters that are used together, laid end to end. Units are numbered as they are laid out. */
typedef struct sk_unit {
  uint32_t struct_size;
  uint32_t flags; /* SK_UNIT_* */
  int64_t elements;
  const char* master_dtype; /* also of the gradients */
  const char* compute_dtype;
  const sk_unit_parameter* parameters; /* since ABI 1.1, in the order of their offsets */
  uint64_t parameter_count;
} sk_unit;

typedef struct sk_model_setup {
  uint32_t struct_size;
  uint32_t rank;
  uint32_t ranks;
  uint32_t reserved;
  const sk_lender* lender; /* valid until end_training */
  /* Since ABI 1.1. For each rank, the number of its host. Hosts count from 0, by their lowest
   * ranks. */
  const uint32_t* hosts;
  const sk_unit* units; /* all that lay_out will get, for a plan that spans them */
  uint64_t unit_count;
} sk_model_setup;

/* Since ABI 1.1. */
enum {
  /* No rank's masters have only a part of a parameter. The optimizer then gets each in its shape,
   * on the ranks that own it, and need not work element by element. */
  SK_LAYOUT_WHOLE_PARAMETERS = 1,
  /* Each replica trains by itself, until finish_step brings them together, and a save has each.
   * Gradients are divided by, and summed over, the ranks of one replica. For all of a model's
   * trainable units or none, with the same `replica` and `replicas`. */
  SK_LAYOUT_REPLICAS_DIFFER = 2
};

/* Comes zeroed, with its size set. Spans may overlap, and reach past the unit's elements. A frozen
 * unit has no gradients. */
typedef struct sk_layout {
  uint32_t struct_size;
  uint32_t flags; /* SK_LAYOUT_* */
  /* The whole unit. Valid from before_forward to after_forward, and likewise in the backward. If
   * the masters are whole too, it stays valid throughout each pass. */
  sk_span weights;
  /* The whole unit. From before_backward to after_backward the trainer puts in this rank's
   * gradients, divided by the ranks. They must stay until a backward synchronizes. */
  sk_span gradients;
  /* The elements from `begin` on, which this rank's optimizer steps and its checkpoints hold. */
  sk_span masters;
  /* For those, the sum of all ranks' `gradients`, after a pass that synchronizes. */
  sk_span master_gradients;
  int64_t begin;
  uint32_t replica; /* as in sk_tensor */
  uint32_t replicas;
  /* Since ABI 1.1. Optional: another offset for each parameter, the same on all ranks, which packs
   * the unit anew. Valid until the next hook. */
  const int64_t* offsets;
  /* For a lossy strategy, below 1: how far a weight may be from its master, as a share of the
   * unit's largest master. `shardkeep check-plugin` holds it to that. */
  double weight_tolerance;
  /* Likewise for a master gradient, as a share of the sum of each rank's largest gradient. */
  double gradient_tolerance;
} sk_layout;

enum {
  /* The ranks that hold the same part may have other values in it, and a save has each's. Without
   * this a save fails if they do. */
  SK_OWN_STATE_DIFFERS = 1
};

/* This rank's part of some state of the strategy's own, which is saved with the model. Only
 * reset_state and finish_step may change it. Since ABI 1.1. */
typedef struct sk_own_state {
  uint32_t struct_size;
  uint32_t flags;   /* SK_OWN_STATE_* */
  const char* name; /* once for each unit */
  /* With a unit, the state has a number for each of that one's elements. The span has those from
   * `begin` on, the ranks' spans cover all, and a load cuts them anew. With -1 it is whole. */
  int64_t unit;
  int64_t begin;
  sk_span span; /* which stays resident */
  /* For a span with no buffer, such as a counter: its elements in the plugin's own memory. */
  void* data;
  const char* dtype;
  uint32_t replica; /* with SK_OWN_STATE_DIFFERS: this rank's place among the part's holders */
  uint32_t reserved;
} sk_own_state;

enum {
  SK_EVENT_RECORDS = 1, /* a backward may follow this forward */
  SK_EVENT_BACKWARD = 2,
  SK_EVENT_SYNCHRONIZES = 4,
  /* Since ABI 1.1, in after_step: `gradients` and `master_gradients` may be freed until the next
   * backward. */
  SK_EVENT_DROPS_GRADIENTS = 8
};

typedef struct sk_event {
  uint32_t struct_size;
  uint32_t flags; /* SK_EVENT_* */
  int64_t unit;   /* -1 in a hook for the whole model */
  int64_t next;   /* the unit that this hook gets next, to prefetch; or -1 */
  /* Since ABI 1.1: the training steps since reset_state, which in finish_step include that one. A
   * resume restores the count for a plugin that has list_state or finish_step. */
  int64_t step;
} sk_event;

/* The planning hooks are pure functions of their arguments, and may run on any thread, several at
 * once. Later minor versions append optional hooks. */
typedef struct sk_plugin {
  uint32_t struct_size;
  uint32_t abi_minor;                   /* SK_ABI_MINOR when the plugin was built */
  const char* name;                     /* what [strategy] name selects */
  const char* summary;                  /* one line for `shardkeep plugins` */
  const char* const* distributed_types; /* those it serves; NULL ends the list */

  /* Optional. Refuses options that it does not know. Without it the plugin takes no options and
   * the hooks get a NULL strategy. */
  sk_error* (*create)(const sk_strategy_setup* setup, sk_strategy** strategy);
  void (*destroy)(sk_strategy* strategy);

  /* Adds the pieces that this rank writes. All ranks' pieces cover each tensor exactly once. */
  sk_error* (*plan_save)(const sk_strategy* strategy, const sk_holdings* holdings, sk_plan* plan);
  /* Adds the pieces that this rank reads. They cover what it holds exactly once. */
  sk_error* (*plan_load)(const sk_strategy* strategy, const sk_holdings* holdings, sk_plan* plan);
  /* Optional. Sets the SK_REPAIR_* that the trainer must make now that the pieces are in place. */
  sk_error* (*after_load)(sk_strategy* strategy, const sk_loaded* loaded, uint32_t* repairs);

  /* The step hooks, which are optional. With the first three, a plugin can shard a model, and also
   * serves the distributed type "sharded_by_<name>". Hooks on one model come one at a time, on any
   * thread, and may return the lender's errors. */
  sk_error* (*begin_training)(const sk_strategy* strategy, const sk_model_setup* setup,
                              sk_training** training);
  void (*end_training)(sk_training* training);
  sk_error* (*lay_out)(sk_training* training, const sk_unit* unit, sk_layout* layout);
  /* In a pass, every rank gets each of the next four for every unit, whichever it has used:
   * before_forward in rising order, before_backward and after_backward in falling order. How they
   * interleave may differ between ranks, so give each its own group, and do not wait in one for
   * another's collective. A unit that runs twice gets the forward's two again. */
  sk_error* (*before_forward)(sk_training* training, const sk_event* event);
  sk_error* (*after_forward)(sk_training* training, const sk_event* event);
  sk_error* (*before_backward)(sk_training* training, const sk_event* event);
  sk_error* (*after_backward)(sk_training* training, const sk_event* event);
  /* Ends a whole forward or backward. */
  sk_error* (*after_pass)(sk_training* training, const sk_event* event);
  sk_error* (*before_step)(sk_training* training, const sk_event* event);
  /* The masters have changed, by a step or a load. */
  sk_error* (*after_step)(sk_training* training, const sk_event* event);

  /* Since ABI 1.1, and optional. After the last lay_out: gives an array of the strategy's own
   * state, valid until the next hook. */
  sk_error* (*list_state)(sk_training* training, const sk_own_state** states, uint64_t* count);
  /* Gives that state its first values, and may read the masters. On all ranks, before the first
   * step of a new model, or of one whose weights were loaded without the state. */
  sk_error* (*reset_state)(sk_training* training, const sk_event* event);
  /* Once for each training step, on all ranks: after its last optimizer, and before that one's
   * after_step. No other hook may change the masters. */
  sk_error* (*finish_step)(sk_training* training, const sk_event* event);
} sk_plugin;

/* The one function that a plugin exports. The result lives as long as the process. */
SK_EXPORT const sk_plugin* shardkeep_plugin_v1(const sk_host* host);

#ifdef __cplusplus
}
#endif

#endif
