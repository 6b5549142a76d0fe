/* A third party's strategy in plain C. Its option `fault` makes it plan wrongly on rank 1. */
#include <stdlib.h>
#include <string.h>

#include "shardkeep/plugin.h"

enum { MAX_DIMENSIONS = 64 };

struct sk_strategy {
  char fault[32];
};

static const sk_host* host;

static sk_error* create(const sk_strategy_setup* setup, sk_strategy** result) {
  for (uint32_t i = 0; i < setup->option_count; ++i) {
    const char* key = setup->options[i].key;
    if (strcmp(key, "fault") != 0) return host->create_error(SK_ERROR_CONFIG, key);
  }
  sk_strategy* strategy = calloc(1, sizeof *strategy);
  if (strategy == NULL) return host->create_error(SK_ERROR_INTERNAL, "out of memory");
  if (setup->option_count > 0 && setup->rank == 1) {
    strncpy(strategy->fault, setup->options[0].text, sizeof strategy->fault - 1);
  }
  *result = strategy;
  return NULL;
}

static void destroy(sk_strategy* strategy) { free(strategy); }

static int has_fault(const sk_strategy* strategy, const char* fault) {
  return strcmp(strategy->fault, fault) == 0;
}

/* Row by row, so that one tensor has several pieces on one rank. */
static void add_rows(sk_plan* plan, uint64_t index, const sk_tensor* tensor, int64_t first) {
  int64_t offsets[MAX_DIMENSIONS];
  int64_t sizes[MAX_DIMENSIONS];
  if (tensor->ndim == 0) {
    host->add_piece(plan, index, NULL, NULL);
    return;
  }
  memcpy(offsets, tensor->offsets, tensor->ndim * sizeof *offsets);
  memcpy(sizes, tensor->sizes, tensor->ndim * sizeof *sizes);
  sizes[0] = 1;
  for (int64_t row = first; row < tensor->sizes[0]; ++row) {
    offsets[0] = tensor->offsets[0] + row;
    host->add_piece(plan, index, offsets, sizes);
  }
}

static sk_error* plan_save(const sk_strategy* strategy, const sk_holdings* holdings,
                           sk_plan* plan) {
  if (has_fault(strategy, "error")) return host->create_error(SK_ERROR_PLUGIN, "out of ideas");
  for (uint64_t i = 0; i < holdings->tensor_count; ++i) {
    const sk_tensor* tensor = &holdings->tensors[i];
    if (tensor->flags & SK_TENSOR_FLAT) return host->create_error(SK_ERROR_PLUGIN, "a flat range");
    if (tensor->replica != 0 && !has_fault(strategy, "every_replica")) continue;
    add_rows(plan, i, tensor, has_fault(strategy, "gap") - has_fault(strategy, "outside"));
    if (has_fault(strategy, "overlap")) add_rows(plan, i, tensor, 1);
  }
  return NULL;
}

static sk_error* plan_load(const sk_strategy* strategy, const sk_holdings* holdings,
                           sk_plan* plan) {
  for (uint64_t i = 0; i < holdings->tensor_count; ++i) {
    add_rows(plan, i, &holdings->tensors[i], has_fault(strategy, "load_gap"));
  }
  return NULL;
}

const sk_plugin* shardkeep_plugin_v1(const sk_host* given) {
  static const char* const types[] = {"ddp", "fsdp2_full_shard", NULL};
  static const sk_plugin plugin = {.struct_size = sizeof(sk_plugin),
                                   .name = "Row-By-Row",
                                   .distributed_types = types,
                                   .create = create,
                                   .destroy = destroy,
                                   .plan_save = plan_save,
                                   .plan_load = plan_load};
  host = given;
  return &plugin;
}
