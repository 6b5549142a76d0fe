/* The ABI of a strategy plugin. A plugin is a shared library that exports shardkeep_plugin_v1 and
 * never links core. It plans; core validates the plan and does all I/O. Plugins are trusted code
 * and are never unloaded.
 */
#ifndef SHARDKEEP_PLUGIN_H
#define SHARDKEEP_PLUGIN_H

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
 * the ranks that may write it, and they all list such tensors in the same order. */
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

/* The planning hooks are pure functions of their arguments, and may run on any thread, several at
 * once. Later minor versions append optional hooks, such as those that shard a training step. */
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
} sk_plugin;

/* The one function that a plugin exports. The result lives as long as the process. */
SK_EXPORT const sk_plugin* shardkeep_plugin_v1(const sk_host* host);

#ifdef __cplusplus
}
#endif

#endif
