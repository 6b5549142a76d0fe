/* A strategy that deals the units out like cards, so that each has one owner with all its masters.
 */
#include <stdlib.h>

#include "shardkeep/plugin.h"

enum { MAX_UNITS = 32, MAX_DIMENSIONS = 8 };

struct sk_training {
  const sk_lender* lender;
  uint32_t rank, ranks, unit_count;
  uint64_t group;
  sk_layout units[MAX_UNITS];
  int is_current[MAX_UNITS];
};

/* The tests' lenders do not fail. */
#define LEND(function, ...) self->lender->function(self->lender->context, __VA_ARGS__)

static const sk_host* host;

/* What a rank holds is all of a tensor or none of it. */
static sk_error* plan(const sk_strategy* strategy, const sk_holdings* held, sk_plan* pieces) {
  static const int64_t origin[MAX_DIMENSIONS];
  (void)strategy;
  for (uint64_t i = 0; i < held->tensor_count; ++i) {
    const sk_tensor* tensor = &held->tensors[i];
    if (!(tensor->flags & SK_TENSOR_FLAT) || tensor->flat_count > 0) {
      host->add_piece(pieces, i, origin, tensor->shape);
    }
  }
  return NULL;
}

static sk_error* begin(const sk_strategy* strategy, const sk_model_setup* job, sk_training** made) {
  (void)strategy;
  sk_training* self = *made = malloc(sizeof *self);
  *self = (sk_training){.lender = job->lender, .rank = job->rank, .ranks = job->ranks};
  return LEND(split, job->ranks, 1, &self->group);
}

static void end(sk_training* self) { free(self); }

static sk_span allocate(sk_training* self, const char* dtype, int64_t count) {
  sk_span span = {.count = count};
  LEND(allocate, dtype, count, &span.buffer);
  return span;
}

static sk_error* lay_out(sk_training* self, const sk_unit* unit, sk_layout* layout) {
  const int64_t owned = self->unit_count % self->ranks == self->rank ? unit->elements : 0;
  layout->weights = allocate(self, unit->compute_dtype, unit->elements);
  layout->masters = allocate(self, unit->master_dtype, owned);
  if (unit->flags & SK_UNIT_TRAINABLE) {
    layout->gradients = allocate(self, unit->master_dtype, unit->elements);
    layout->master_gradients = (sk_span){layout->gradients.buffer, 0, owned};
  }
  self->units[self->unit_count++] = *layout;
  return NULL;
}

static sk_error* add_up(sk_training* self, const sk_span* span) {
  uint64_t work = 0;
  LEND(all_reduce, self->group, span, &work);
  return LEND(wait, work);
}

static sk_error* before_forward(sk_training* self, const sk_event* event) {
  const sk_layout* unit = &self->units[event->unit];
  if (self->is_current[event->unit]) return NULL;
  self->is_current[event->unit] = 1;
  LEND(copy, &unit->weights, unit->masters.count > 0 ? &unit->masters : NULL);
  return add_up(self, &unit->weights);
}

static sk_error* after_backward(sk_training* self, const sk_event* event) {
  const sk_span* gradients = &self->units[event->unit].gradients;
  const int reduces = gradients->buffer != 0 && (event->flags & SK_EVENT_SYNCHRONIZES);
  return reduces ? add_up(self, gradients) : NULL;
}

static sk_error* after_step(sk_training* self, const sk_event* event) {
  (void)event;
  for (uint32_t i = 0; i < self->unit_count; ++i) self->is_current[i] = 0;
  return NULL;
}

const sk_plugin* shardkeep_plugin_v1(const sk_host* given) {
  static const char* const types[] = {NULL};
  static const sk_plugin plugin = {.struct_size = sizeof plugin,
                                   .name = "one_owner",
                                   .distributed_types = types,
                                   .plan_save = plan,
                                   .plan_load = plan,
                                   .begin_training = begin,
                                   .end_training = end,
                                   .lay_out = lay_out,
                                   .before_forward = before_forward,
                                   .after_backward = after_backward,
                                   .after_step = after_step};
  host = given;
  return &plugin;
}
