/* Fits a cubic to random points by SGD with momentum, in C99 and with no torch. It saves every 500
 * steps, and goes on from the newest checkpoint.
 *
 *   fit_cubic STEPS
 */
#include <inttypes.h>
#include <shardkeep/trainer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TERMS = 4, SAVE_EVERY = 500, OBJECTS = 3 };

typedef struct {
  double coefficients[TERMS];
  double velocity[TERMS];
  uint64_t random_state;
} Fit;

static const char* const object_names[OBJECTS] = {"model", "optimizer", "points"};

/* Between -1 and 1, from a linear congruential generator. */
static double next_point(Fit* fit) {
  fit->random_state = fit->random_state * 48271 % 2147483647;
  return (double)fit->random_state / 1073741824 - 1;
}

static void train_step(Fit* fit) {
  const double x = next_point(fit);
  const double powers[TERMS] = {1, x, x * x, x * x * x};
  double residual = -(1 - 2 * powers[1] + 0.5 * powers[2] + 3 * powers[3]);
  for (int i = 0; i < TERMS; ++i) residual += fit->coefficients[i] * powers[i];
  for (int i = 0; i < TERMS; ++i) {
    fit->velocity[i] = 0.9 * fit->velocity[i] + residual * powers[i];
    fit->coefficients[i] -= 0.02 * fit->velocity[i];
  }
}

/* Each object has one tensor. The same description says where to read it and where to load it. */
static sk_error* add_object(Fit* fit, const char* name, int with_tensor, sk_state* state) {
  static const int64_t shape[] = {TERMS};
  sk_tensor tensor = {.struct_size = sizeof tensor, .dtype = "F64", .ndim = 1, .shape = shape};
  sk_object object = {.struct_size = sizeof object,
                      .name = name,
                      .distributed_type = "local",
                      .tensors = &tensor,
                      .tensor_count = with_tensor ? 1 : 0};
  if (strcmp(name, "model") == 0) {
    object.kind = SK_KIND_MODEL;
    tensor.name = "model/coefficients";
    tensor.data = fit->coefficients;
  } else if (strcmp(name, "optimizer") == 0) {
    object.kind = SK_KIND_OPTIMIZER;
    tensor.name = "optimizer/coefficients/velocity";
    tensor.data = fit->velocity;
  } else {
    tensor.name = "points/random_state";
    tensor.dtype = "U64";
    tensor.ndim = 0;
    tensor.data = &fit->random_state;
  }
  return sk_state_add(state, &object);
}

/* With one rank, all state counts as replicated. */
static sk_error* describe(void* fit, const sk_query* query, sk_state* state, uint64_t* token) {
  (void)token;
  sk_error* error = NULL;
  for (uint64_t i = 0; !error && i < query->object_count; ++i) {
    error = add_object(fit, query->objects[i], (query->parts & SK_PART_REPLICATED) != 0, state);
  }
  return error;
}

static sk_error* prepare(void* fit, const sk_contents* contents, sk_state* destinations) {
  sk_error* error = NULL;
  const sk_object* offered = contents->objects;
  for (uint32_t i = 0; !error && i < contents->object_count; ++i) {
    error = add_object(fit, offered->name, 1, destinations);
    /* A later library's structs may be longer than this program's. */
    offered = (const sk_object*)((const char*)offered + offered->struct_size);
  }
  return error;
}

static sk_error* resume(sk_keeper* keeper, Fit* fit, int64_t* step) {
  const sk_receiver receiver = {.struct_size = sizeof receiver, .context = fit, .prepare = prepare};
  sk_error* error = sk_keeper_track(keeper, object_names, OBJECTS);
  if (!error) error = sk_keeper_load(keeper, NULL, NULL, 0, &receiver);
  return error ? error : sk_keeper_step(keeper, step);
}

static sk_error* train(sk_keeper* keeper, Fit* fit, int64_t last_step) {
  int64_t step = 0;
  sk_error* error = resume(keeper, fit, &step);
  if (!error) printf("starting after step %" PRId64 "\n", step);
  while (!error && step++ < last_step) {
    error = sk_keeper_fence(keeper, "optimizer");
    if (error) break;
    train_step(fit);
    error = sk_keeper_end_step(keeper, "optimizer");
    if (!error) error = sk_keeper_mark(keeper);
    if (!error && step % SAVE_EVERY == 0) error = sk_keeper_save(keeper, NULL, NULL);
  }
  /* Closing waits for the saves, and reports one that failed. */
  return error ? error : sk_keeper_close(keeper, NULL);
}

int main(int argc, char** argv) {
  char* rest = NULL;
  const int64_t steps = argc == 2 ? strtoll(argv[1], &rest, 10) : 0;
  if (steps <= 0 || *rest != '\0') {
    fprintf(stderr, "usage: fit_cubic STEPS\n");
    return 2;
  }

  Fit fit = {.random_state = 1};
  const sk_config config = {.struct_size = sizeof config};
  const sk_trainer trainer = {
      .struct_size = sizeof trainer, .ranks = 1, .context = &fit, .describe = describe};
  sk_keeper* keeper = NULL;
  sk_error* error = sk_keeper_create(&config, &trainer, &keeper);
  if (!error) {
    error = train(keeper, &fit, steps);
    sk_keeper_destroy(keeper);
  }
  if (error) {
    fprintf(stderr, "fit_cubic: %s\n", sk_error_message(error));
    sk_error_destroy(error);
    return 1;
  }
  for (int i = 0; i < TERMS; ++i) printf("x^%d: %.17g\n", i, fit.coefficients[i]);
  return 0;
}
