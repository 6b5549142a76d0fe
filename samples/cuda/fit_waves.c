/* Fits a sum of cosines on one GPU for each rank, with no torch. The strategy in shardkeep.toml
 * shards it over this program's own communicator, and rank 0 alone saves every 100 steps.
 *
 *   torchrun --nproc-per-node 2 --no-python fit_waves STEPS
 */
#include <inttypes.h>
#include <shardkeep/nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

enum { SAVE_EVERY = 100, GATE_SECONDS = 600 };

static const char kStrategysState[] = "@strategy:model";

typedef struct {
  int rank, ranks, gpu;
  cudaStream_t stream;
  sk_nccl* nccl;
  sk_sharding* sharding;
  const sk_placement* placement;
} Fit;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "fit_waves: %s\n", what);
  exit(1);
}

static void check(sk_error* error) { require(!error, error ? sk_error_message(error) : ""); }
static void check_cuda(cudaError_t result) { require(!result, cudaGetErrorString(result)); }
static void check_nccl(ncclResult_t result) { require(!result, ncclGetErrorString(result)); }

static int number_in(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  return text ? (int)strtol(text, NULL, 10) : otherwise;
}

/* Rank 0 leaves NCCL's id in a file that is named after the launcher. */
static ncclComm_t join_ranks(const Fit* fit) {
  char name[64];
  snprintf(name, sizeof name, "nccl-id-%d", (int)getppid());
  ncclUniqueId id;
  if (fit->rank == 0) {
    check_nccl(ncclGetUniqueId(&id));
    FILE* file = fopen(name, "wb");
    require(file && fwrite(&id, sizeof id, 1, file) == 1 && !fclose(file), "cannot write the id");
  }
  for (int tries = 0, has_id = fit->rank == 0; !has_id; ++tries) {
    require(tries < 600, "rank 0 has not started within a minute");
    usleep(100000);
    FILE* file = fopen(name, "rb");
    has_id = file && fread(&id, sizeof id, 1, file) == 1;
    if (file) fclose(file);
  }
  ncclComm_t communicator = NULL;
  check_nccl(ncclCommInitRank(&communicator, fit->ranks, id, fit->rank));
  if (fit->rank == 0) remove(name);
  return communicator;
}

static sk_error* all_gather(void* fit, const void* mine, uint64_t bytes, void* all) {
  return sk_nccl_all_gather(((Fit*)fit)->nccl, mine, bytes, all);
}

static sk_error* current_stream(void* fit, uint32_t device, void** stream) {
  (void)device;
  *stream = ((Fit*)fit)->stream;
  return NULL;
}

/* The model has this rank's masters. Plain descent has no state. */
static sk_error* add_object(const Fit* fit, const char* name, uint32_t parts, sk_state* state) {
  static const int64_t shape[] = {TERMS};
  const sk_placement* placement = fit->placement;
  const int is_model = strcmp(name, "model") == 0;
  const int differs = (placement->flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0;
  const int is_replicated = placement->is_whole && !differs;
  const sk_tensor tensor = {.struct_size = sizeof tensor,
                            .flags = SK_TENSOR_FLAT | (differs ? SK_TENSOR_REPLICAS_DIFFER : 0),
                            .name = "model/weights",
                            .dtype = "F32",
                            .spread = is_replicated ? SK_SPREAD_REPLICATED : SK_SPREAD_SHARDED,
                            .ndim = 1,
                            .shape = shape,
                            .flat_begin = placement->flat_begin,
                            .flat_count = placement->masters.count,
                            .replica = placement->replica,
                            .replicas = placement->replicas,
                            .data = sk_nccl_address(fit->nccl, &placement->masters),
                            .device = SK_CUDA_DEVICE(fit->gpu)};
  const uint32_t part = is_replicated ? SK_PART_REPLICATED : SK_PART_STEADY;
  const sk_object object = {.struct_size = sizeof object,
                            .kind = is_model ? SK_KIND_MODEL : SK_KIND_OPTIMIZER,
                            .name = name,
                            .distributed_type = sk_sharding_type(fit->sharding),
                            .tensors = &tensor,
                            .tensor_count = is_model && (parts & part) ? 1 : 0};
  return sk_state_add(state, &object);
}

static sk_error* describe(void* fit, const sk_query* query, sk_state* state, uint64_t* token) {
  (void)token;
  sk_error* error = NULL;
  for (uint64_t i = 0; !error && i < query->object_count; ++i) {
    const char* name = query->objects[i];
    error = strcmp(name, kStrategysState) == 0
                ? sk_sharding_describe_state(((Fit*)fit)->sharding, name, query->parts, state)
                : add_object(fit, name, query->parts, state);
  }
  return error;
}

static sk_error* prepare(void* fit, const sk_contents* contents, sk_state* destinations) {
  /* A load offers the model first and on its own, and the strategy's state last. */
  const sk_object* last = &contents->objects[contents->object_count - 1];
  if (strcmp(last->name, kStrategysState) == 0) {
    return sk_sharding_prepare_state(((Fit*)fit)->sharding, last, destinations);
  }
  if (last->kind != SK_KIND_MODEL) return NULL;
  return add_object(fit, "model", SK_PART_REPLICATED | SK_PART_STEADY, destinations);
}

static sk_error* finish(void* fit, const char* name, uint32_t repairs) {
  (void)repairs;
  sk_sharding* sharding = ((Fit*)fit)->sharding;
  return strcmp(name, kStrategysState) == 0 ? sk_sharding_restore_state(sharding)
                                            : sk_sharding_end_step(sharding);
}

static void shard(sk_keeper* keeper, Fit* fit) {
  const sk_module root = {.struct_size = sizeof root, .class_name = "Waves"};
  const sk_parameter weights = {.struct_size = sizeof weights,
                                .flags = SK_PARAMETER_TRAINABLE,
                                .name = "weights",
                                .dtype = "F32",
                                .elements = TERMS};
  const sk_model model = {.struct_size = sizeof model,
                          .flags = SK_MODEL_TRACKS_STRATEGY,
                          .modules = &root,
                          .module_count = 1,
                          .parameters = &weights,
                          .parameter_count = 1,
                          .compute_dtype = "F32"};
  check(sk_keeper_shard(keeper, &model, sk_nccl_lender(fit->nccl), &fit->sharding));
  fit->placement = sk_sharding_placement(fit->sharding, 0);
}

static void train_step(sk_keeper* keeper, const Fit* fit, int64_t step, float* error) {
  const sk_placement* placement = fit->placement;
  const float x = 3.14159F * (float)((step * fit->ranks + fit->rank) * 389 % 1009) / 1009;
  check(sk_sharding_begin_forward(fit->sharding, 0, SK_FORWARD_RECORDS));
  forward(sk_nccl_address(fit->nccl, &placement->weights), x, error, fit->stream);
  check(sk_sharding_end_forward(fit->sharding, 0));

  uint32_t adds = 0;
  uint8_t used = 0;
  check(sk_sharding_begin_backward(fit->sharding, 0, SK_BACKWARD_SYNCHRONIZES));
  check(sk_sharding_begin_gradient(fit->sharding, 0, &adds));
  backward(error, x, 1.0F / (float)placement->averaged_ranks,
           sk_nccl_address(fit->nccl, &placement->gradients), fit->stream);
  check(sk_sharding_finish_backward(fit->sharding, &used));

  check(sk_sharding_begin_step(fit->sharding));
  check(sk_keeper_fence(keeper, "optimizer"));
  descend(sk_nccl_address(fit->nccl, &placement->masters),
          sk_nccl_address(fit->nccl, &placement->master_gradients), placement->masters.count,
          fit->stream);
  check_cuda(cudaGetLastError());
  check(sk_sharding_finish_step(fit->sharding, NULL, 0));
  check(sk_keeper_end_step(keeper, "optimizer"));
  check(sk_keeper_mark(keeper));
}

static void train(sk_keeper* keeper, Fit* fit, int64_t last_step) {
  static const char* const names[] = {"model", "optimizer", kStrategysState};
  const sk_receiver receiver = {
      .struct_size = sizeof receiver, .context = fit, .prepare = prepare, .finish = finish};
  int64_t step = 0;
  void* error = NULL;
  check_cuda(cudaMalloc(&error, sizeof(float)));
  check(sk_keeper_track(keeper, names, sk_sharding_has_state(fit->sharding) ? 3 : 2));
  check(sk_keeper_load(keeper, NULL, NULL, 0, &receiver));
  check(sk_keeper_step(keeper, &step));
  if (fit->rank == 0) printf("starting after step %" PRId64 "\n", step);
  while (step++ < last_step) {
    train_step(keeper, fit, step, error);
    if (fit->rank == 0 && step % SAVE_EVERY == 0) check(sk_keeper_save(keeper, NULL, NULL));
  }
  check(sk_keeper_close(keeper, NULL));
  check_cuda(cudaFree(error));
}

int main(int argc, char** argv) {
  const int64_t steps = argc == 2 ? strtoll(argv[1], NULL, 10) : 0;
  require(steps > 0, "give the number of steps");
  Fit fit = {.rank = number_in("RANK", 0),
             .ranks = number_in("WORLD_SIZE", 1),
             .gpu = number_in("LOCAL_RANK", 0)};
  check_cuda(cudaSetDevice(fit.gpu));
  check_cuda(cudaStreamCreateWithFlags(&fit.stream, cudaStreamNonBlocking));
  ncclComm_t communicator = join_ranks(&fit);
  check(sk_nccl_create(communicator, fit.stream, &fit.nccl));

  const sk_config config = {.struct_size = sizeof config};
  const sk_trainer trainer = {.struct_size = sizeof trainer,
                              .rank = (uint32_t)fit.rank,
                              .ranks = (uint32_t)fit.ranks,
                              .context = &fit,
                              .all_gather = all_gather,
                              .describe = describe,
                              .current_stream = current_stream,
                              .flags = SK_TRAINER_GATED};
  sk_keeper* keeper = NULL;
  check(sk_keeper_create(&config, &trainer, &keeper));
  /* Or a rank could run on to a wait for its GPU, and hold up the thread that reads its state. */
  check(sk_nccl_use_gates(fit.nccl, keeper, "model", GATE_SECONDS));
  shard(keeper, &fit);
  train(keeper, &fit, steps);
  sk_keeper_destroy(keeper);
  sk_sharding_destroy(fit.sharding);
  sk_nccl_destroy(fit.nccl);
  check_nccl(ncclCommDestroy(communicator));
  return 0;
}
