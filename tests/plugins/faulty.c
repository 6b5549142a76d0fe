/* A strategy that shards the masters and gathers all weights for each forward. It is right, except
 * for the one mistake that its option `fault` names. */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shardkeep/plugin.h"

enum { MAX_UNITS = 16, MAX_DIMENSIONS = 8 };

struct sk_strategy {
  char fault[32];
  uint32_t rank;
};

struct sk_training {
  const sk_strategy* strategy;
  const sk_lender* lender;
  int64_t ranks;
  uint64_t gathering, reducing;
  int unit_count;
  sk_layout units[MAX_UNITS];
  uint64_t reductions[MAX_UNITS];
  int gathered[MAX_UNITS];
  int has_run[MAX_UNITS]; /* in this forward */
  int is_stepping;
};

/* check-plugin's lender ends the process where another would return an error. */
#define LEND(function, ...) self->lender->function(self->lender->context, __VA_ARGS__)

static const sk_host* host;

static int has(const sk_strategy* strategy, const char* fault) {
  return strcmp(strategy->fault, fault) == 0;
}

static sk_error* refuse(const char* reason) { return host->create_error(SK_ERROR_CONFIG, reason); }

static sk_error* create(const sk_strategy_setup* setup, sk_strategy** result) {
  sk_strategy made = {.rank = setup->rank};
  for (uint32_t i = 0; i < setup->option_count; ++i) {
    const sk_option* option = &setup->options[i];
    if (strcmp(option->key, "fault") == 0) {
      strncpy(made.fault, option->text, sizeof made.fault - 1);
    } else if (!has(&made, "any_option")) {
      return refuse(has(&made, "vague_refusal") ? "no" : option->key);
    }
  }
  if (has(&made, "prints")) puts("a word from the plugin");
  *result = malloc(sizeof made);
  **result = made;
  return NULL;
}

static void destroy(sk_strategy* strategy) { free(strategy); }

/* Element by element, which serves for whole tensors and flat ranges alike. */
static void add_elements(sk_plan* plan, uint64_t index, const sk_tensor* tensor, int64_t left_out,
                         int backwards) {
  static const int64_t ones[MAX_DIMENSIONS] = {1, 1, 1, 1, 1, 1, 1, 1};
  int64_t count = 1;
  for (uint32_t d = 0; d < tensor->ndim; ++d) count *= tensor->shape[d];
  if (tensor->flags & SK_TENSOR_FLAT) count = tensor->flat_count;
  for (int64_t i = left_out; i < count; ++i) {
    int64_t offsets[MAX_DIMENSIONS];
    int64_t element = tensor->flat_begin + (backwards ? count - 1 - i : i);
    for (uint32_t d = tensor->ndim; d-- > 0; element /= tensor->shape[d]) {
      offsets[d] = element % tensor->shape[d];
    }
    host->add_piece(plan, index, offsets, ones);
  }
}

static sk_error* plan_save(const sk_strategy* strategy, const sk_holdings* held, sk_plan* plan) {
  static int plans_made;
  const int backwards = has(strategy, "changing_plan") && ++plans_made % 2;
  if (has(strategy, "crash")) raise(SIGSEGV);
  if (has(strategy, "exit")) exit(0);
  for (uint64_t i = 0; i < held->tensor_count; ++i) {
    const sk_tensor* tensor = &held->tensors[i];
    const int is_flat = (tensor->flags & SK_TENSOR_FLAT) != 0;
    if (has(strategy, "no_empty_shard") && is_flat && tensor->flat_count == 0) {
      return refuse("an empty shard");
    }
    const uint32_t place = has(strategy, "rank_0_writes") ? strategy->rank : tensor->replica;
    if (!is_flat && place != 0 && !has(strategy, "overlap")) continue;
    add_elements(plan, i, tensor, has(strategy, "gap"), backwards);
  }
  return NULL;
}

static sk_error* plan_load(const sk_strategy* strategy, const sk_holdings* held, sk_plan* plan) {
  for (uint64_t i = 0; i < held->tensor_count; ++i) {
    add_elements(plan, i, &held->tensors[i], has(strategy, "load_gap"), 0);
  }
  return NULL;
}

static sk_error* after_load(sk_strategy* strategy, const sk_loaded* loaded, uint32_t* repairs) {
  (void)loaded, (void)repairs;
  return has(strategy, "failing_load") ? refuse("cannot repair") : NULL;
}

static sk_error* begin(const sk_strategy* strategy, const sk_model_setup* job, sk_training** made) {
  if (has(strategy, "no_ranks") || (has(strategy, "lone_refusal") && job->rank == 1)) {
    return refuse("not here");
  }
  sk_training* self = *made = malloc(sizeof *self);
  *self = (sk_training){.strategy = strategy, .lender = job->lender, .ranks = job->ranks};
  LEND(split, job->ranks, 1, &self->gathering);
  LEND(split, job->ranks, 1, &self->reducing);
  return NULL;
}

static sk_span allocate(sk_training* self, const char* dtype, int64_t count) {
  sk_span span = {.count = count};
  LEND(allocate, dtype, count, &span.buffer);
  return span;
}

static void end(sk_training* self) {
  if (has(self->strategy, "stray_work")) {
    const sk_span span = allocate(self, "F32", 1);
    uint64_t work = 0;
    LEND(all_reduce, self->reducing, &span, &work);
  }
  free(self);
}

static sk_error* lay_out(sk_training* self, const sk_unit* unit, sk_layout* layout) {
  const sk_strategy* strategy = self->strategy;
  const int is_narrow = strcmp(unit->compute_dtype, unit->master_dtype) != 0;
  if (is_narrow && has(strategy, "refuses_narrow")) return refuse("only one dtype");
  const int64_t run = (unit->elements + self->ranks - 1) / self->ranks;
  const int64_t whole = run * self->ranks;
  layout->begin = run * strategy->rank;
  layout->weights = allocate(self, has(strategy, "wide") ? "F32" : unit->compute_dtype, whole);
  layout->masters = allocate(self, unit->master_dtype, run);
  if (has(strategy, "rounds_down")) layout->masters.count = unit->elements / self->ranks;
  if (unit->flags & SK_UNIT_TRAINABLE) {
    layout->gradients = allocate(self, unit->master_dtype, whole);
    layout->master_gradients = allocate(self, unit->master_dtype, layout->masters.count);
  }
  self->units[self->unit_count++] = *layout;
  return NULL;
}

static sk_error* gather(sk_training* self, const sk_event* event) {
  const sk_strategy* strategy = self->strategy;
  const sk_layout* unit = &self->units[event->unit];
  if (self->gathered[event->unit] && !has(strategy, "waits_in_backward")) return NULL;
  self->gathered[event->unit] = 1;
  sk_span own = {unit->weights.buffer, unit->begin, unit->masters.count};
  own.offset += has(strategy, "out_of_range");
  LEND(copy, &own, &unit->masters);
  uint64_t work = 0;
  if (has(strategy, "mismatch") && strategy->rank == 1) {
    LEND(all_reduce, self->gathering, &unit->weights, &work);
  }
  LEND(all_gather, self->gathering, &unit->weights, &work);
  for (uint32_t done = 0; has(strategy, "polls") && !done;) LEND(is_done, work, &done);
  if (has(strategy, "waits_twice")) LEND(wait, work);
  return has(strategy, "no_wait") ? NULL : LEND(wait, work);
}

static sk_error* before_forward(sk_training* self, const sk_event* event) {
  if (self->has_run[event->unit]++ && has(self->strategy, "counts_calls")) {
    return refuse("a second call");
  }
  return gather(self, event);
}

static sk_error* after_forward(sk_training* self, const sk_event* event) {
  const uint64_t weights = self->units[event->unit].weights.buffer;
  if (has(self->strategy, "frees") || has(self->strategy, "loses")) LEND(set_resident, weights, 0);
  if (has(self->strategy, "loses")) LEND(set_resident, weights, 1);
  if (has(self->strategy, "frees_after_evaluation") && !(event->flags & SK_EVENT_RECORDS)) {
    LEND(set_resident, weights, 0);
  }
  while (has(self->strategy, "hang")) pause();
  return NULL;
}

static sk_error* after_backward(sk_training* self, const sk_event* event) {
  const sk_layout* unit = &self->units[event->unit];
  uint64_t* work = &self->reductions[event->unit];
  if (unit->gradients.buffer == 0) return NULL;
  if (!(event->flags & SK_EVENT_SYNCHRONIZES)) {
    return has(self->strategy, "drops_gradients") ? LEND(copy, &unit->gradients, NULL) : NULL;
  }
  if (has(self->strategy, "own_gradients")) {
    const sk_span own = {unit->gradients.buffer, unit->begin, unit->masters.count};
    return LEND(copy, &unit->master_gradients, &own);
  }
  LEND(reduce_scatter, self->reducing, &unit->master_gradients, &unit->gradients, work);
  if (has(self->strategy, "waits_in_backward")) {
    LEND(wait, *work);
    *work = 0;
  }
  return NULL;
}

static sk_error* after_pass(sk_training* self, const sk_event* event) {
  (void)event;
  for (int i = 0; i < self->unit_count; ++i) {
    if (self->reductions[i] != 0) LEND(wait, self->reductions[i]);
    self->reductions[i] = 0;
    self->has_run[i] = 0;
  }
  return NULL;
}

static sk_error* before_step(sk_training* self, const sk_event* event) {
  (void)event;
  self->is_stepping = 1;
  return NULL;
}

static sk_error* after_step(sk_training* self, const sk_event* event) {
  (void)event;
  if (!has(self->strategy, self->is_stepping ? "stale_weights" : "ignores_load")) {
    memset(self->gathered, 0, sizeof self->gathered);
  }
  self->is_stepping = 0;
  return NULL;
}

const sk_plugin* shardkeep_plugin_v1(const sk_host* given) {
  static const char* const types[] = {NULL};
  static const sk_plugin plugin = {.struct_size = sizeof plugin,
                                   .name = "faulty",
                                   .distributed_types = types,
                                   .create = create,
                                   .destroy = destroy,
                                   .plan_save = plan_save,
                                   .plan_load = plan_load,
                                   .after_load = after_load,
                                   .begin_training = begin,
                                   .end_training = end,
                                   .lay_out = lay_out,
                                   .before_forward = before_forward,
                                   .after_forward = after_forward,
                                   .before_backward = gather,
                                   .after_backward = after_backward,
                                   .after_pass = after_pass,
                                   .before_step = before_step,
                                   .after_step = after_step};
  host = given;
  return &plugin;
}
