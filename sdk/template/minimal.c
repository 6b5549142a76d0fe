/* A whole strategy: every rank keeps everything, and each unit's gradients are all-reduced. */
#include <shardkeep/plugin.h>
#include <stdlib.h>

struct sk_training {
  const sk_lender* lender;
  uint64_t all_ranks; /* a group, or 0 if this rank is alone */
  sk_layout* units;
  size_t unit_count;
};

static const sk_host* host;

static sk_error* plan_whole(const sk_holdings* held, sk_plan* plan, int on_every_replica) {
  static const int64_t origin[64]; /* no tensor has more dimensions */
  const sk_tensor* tensor = held->tensors;
  for (uint64_t i = 0; i < held->tensor_count; ++i) {
    if (on_every_replica || tensor->replica == 0) host->add_piece(plan, i, origin, tensor->shape);
    tensor = (const sk_tensor*)((const char*)tensor + tensor->struct_size); /* it may have grown */
  }
  return NULL;
}

static sk_error* plan_save(const sk_strategy* strategy, const sk_holdings* held, sk_plan* plan) {
  return (void)strategy, plan_whole(held, plan, 0);
}

static sk_error* plan_load(const sk_strategy* strategy, const sk_holdings* held, sk_plan* plan) {
  return (void)strategy, plan_whole(held, plan, 1);
}

static sk_error* begin(const sk_strategy* strategy, const sk_model_setup* job, sk_training** made) {
  (void)strategy;
  const sk_lender* lender = job->lender;
  uint64_t group = 0;
  sk_error* error = lender->split(lender->context, job->ranks, 1, &group);
  if (error) return error;
  sk_training* self = malloc(sizeof *self);
  if (!self) return host->create_error(SK_ERROR_INTERNAL, "out of memory");
  *self = (sk_training){.lender = lender, .all_ranks = group};
  *made = self;
  return NULL;
}

static void end(sk_training* self) {
  free(self->units);
  free(self);
}

static sk_error* allocate(sk_training* self, const char* dtype, int64_t count, sk_span* span) {
  span->count = count;
  return self->lender->allocate(self->lender->context, dtype, count, &span->buffer);
}

static sk_error* lay_out(sk_training* self, const sk_unit* unit, sk_layout* layout) {
  sk_layout* units = realloc(self->units, (self->unit_count + 1) * sizeof *units);
  if (!units) return host->create_error(SK_ERROR_INTERNAL, "out of memory");
  self->units = units;
  sk_layout made = {.struct_size = layout->struct_size};
  sk_error* error = allocate(self, unit->master_dtype, unit->elements, &made.masters);
  if (!error) error = allocate(self, unit->compute_dtype, unit->elements, &made.weights);
  if (!error && (unit->flags & SK_UNIT_TRAINABLE)) {
    error = allocate(self, unit->master_dtype, unit->elements, &made.gradients);
  }
  made.master_gradients = made.gradients; /* they are summed in place */
  if (!error) *layout = units[self->unit_count++] = made;
  return error;
}

static sk_error* before_forward(sk_training* self, const sk_event* event) {
  const sk_layout* unit = &self->units[event->unit];
  return self->lender->copy(self->lender->context, &unit->weights, &unit->masters);
}

static sk_error* after_backward(sk_training* self, const sk_event* event) {
  const sk_span* summed = &self->units[event->unit].gradients;
  if (!summed->buffer || !(event->flags & SK_EVENT_SYNCHRONIZES)) return NULL;
  uint64_t work = 0;
  sk_error* error = self->lender->all_reduce(self->lender->context, self->all_ranks, summed, &work);
  return error ? error : self->lender->wait(self->lender->context, work);
}

const sk_plugin* shardkeep_plugin_v1(const sk_host* given) {
  static const char* const other_engines[] = {NULL};
  static const sk_plugin plugin = {.struct_size = sizeof plugin,
                                   .abi_minor = SK_ABI_MINOR,
                                   .name = "minimal",
                                   .distributed_types = other_engines,
                                   .plan_save = plan_save,
                                   .plan_load = plan_load,
                                   .begin_training = begin,
                                   .end_training = end,
                                   .lay_out = lay_out,
                                   .before_forward = before_forward,
                                   .after_backward = after_backward};
  host = given;
  return &plugin;
}
