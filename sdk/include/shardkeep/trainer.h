/* The ABI of libshardkeep for trainers and their adapters.
 *
 * Each rank has one keeper, and calls it from one thread at a time. The keeper's own threads call
 * the trainer back, also while the trainer is in a forward, a backward or a collective. In the
 * child of a fork, a keeper can only be closed and destroyed, which does nothing there.
 */
#ifndef SHARDKEEP_TRAINER_H
#define SHARDKEEP_TRAINER_H

#include "shardkeep/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sk_keeper sk_keeper;
typedef struct sk_saving sk_saving;
typedef struct sk_state sk_state;   /* collects objects during a callback */
typedef struct sk_counts sk_counts; /* collects collective counts during a callback */

SK_EXPORT const char* sk_version(void);

SK_EXPORT sk_error* sk_error_create(uint32_t code, const char* message);
SK_EXPORT uint32_t sk_error_code(const sk_error* error);
SK_EXPORT const char* sk_error_message(const sk_error* error);
SK_EXPORT void sk_error_destroy(sk_error* error);

/* ---- Describing state ---- */

/* Small state, such as a scheduler's. */
typedef struct sk_value {
  uint32_t struct_size;
  uint32_t spread;  /* SK_SPREAD_*; a sharded value comes from the lowest rank that has it */
  const char* name; /* its object's name, alone or followed by "/..." */
  const char* json;
} sk_value;

enum {
  /* Gradients have gathered since the last step, so a save could not be resumed exactly. */
  SK_OBJECT_ACCUMULATING = 1,
  /* Has sharded state, even if this rank holds none of it. */
  SK_OBJECT_SHARDED = 2,
  /* Every rank has one of its own, and all of its state is private. */
  SK_OBJECT_PER_RANK = 4,
  /* Its private state is of use only on as many ranks, each with the same `layout`. */
  SK_OBJECT_BOUND_TO_LAYOUT = 8,
  /* No engine has wrapped it, so the strategy named in the configuration need not serve it. */
  SK_OBJECT_UNWRAPPED = 16,
  /* The lowest caller's word on these two counts for all ranks. A save leaves the object out, or
   * its frozen tensors; a load is then offered it with the second flag. */
  SK_OBJECT_LEFT_OUT = 32,
  SK_OBJECT_WITHOUT_FROZEN = 64,
  /* Its frozen tensors are not those that the trainer would make again. On any rank, this overrides
   * SK_OBJECT_WITHOUT_FROZEN. Since ABI 1.1. */
  SK_OBJECT_FROZEN_CHANGED = 128,
  /* Each rank has only some of its tensors and values, as the stage of a pipeline has, and the
   * object is their union. All count as sharded, so describe them in SK_PART_STEADY and watch them.
   * Core finds the replicas. On all ranks or none. Since ABI 1.1. */
  SK_OBJECT_SPLIT = 256
};

typedef struct sk_object {
  uint32_t struct_size;
  uint32_t kind; /* SK_KIND_* */
  /* Without a slash. One that starts with @ is the adapter's own: a load can do without it. */
  const char* name;
  const char* distributed_type;
  const char* layout; /* optional: any text that tells this rank's shards from others */
  uint32_t flags;     /* SK_OBJECT_* */
  uint32_t reserved;
  const sk_tensor* tensors;
  uint64_t tensor_count;
  const sk_value* values;
  uint64_t value_count;
  /* For SK_PART_WATCH: the memory of the sharded tensors, and a number that moves whenever one of
   * them is known to have been written. */
  const void* const* span_addresses;
  const uint64_t* span_bytes;
  uint64_t span_count;
  uint64_t version;
  /* Optional: a count of such writes that moves equally on all ranks that run the same code. */
  uint64_t writes;
  /* As sk_tensor.device, for each span. NULL if all are on the host. */
  const uint32_t* span_devices;
  /* For SK_PART_WATCH: the host's memory in which `keep` has copied some of the object. It counts
   * against checkpoint.pool_mib. Since ABI 1.1. */
  uint64_t kept_bytes;
  /* Optional, for a model that may turn out to be split: a hash of its weights' names. Core
   * compares those of all ranks, for sk_keeper_is_split. Since ABI 1.1. */
  uint64_t names_hash;
} sk_object;

/* Copies the description, not the tensors. */
SK_EXPORT sk_error* sk_state_add(sk_state* state, const sk_object* object);

enum {
  SK_PART_WATCH = 1,      /* spans and version; asked for at every mark, so keep it cheap */
  SK_PART_STEADY = 2,     /* all but replicated state, where it only changes in a step */
  SK_PART_REPLICATED = 4, /* asked for on the trainer's own thread only */
  SK_PART_MOVING = 8,     /* what moves on between steps, as it was when `kept` was made */
  /* The next two are asked only of a trainer with the flag of the same name. Since ABI 1.1. */
  SK_PART_STEPPED = 16,      /* alone, of an optimizer: its weights that are not sharded */
  SK_PART_FINGERPRINTS = 32, /* for a save with `attach`: values that identify frozen tensors */
  /* Since ABI 1.1, for a gather with the pattern "@outline*": tensors that say how it is built. */
  SK_PART_OUTLINE = 64
};

typedef struct sk_query {
  uint32_t struct_size;
  uint32_t parts; /* SK_PART_* */
  uint64_t kept;  /* from sk_trainer.keep */
  const char* const* objects;
  uint64_t object_count;
  /* Those of `objects` that the calling rank found to be sharded. */
  const char* const* sharded_objects;
  uint64_t sharded_object_count;
} sk_query;

SK_EXPORT sk_error* sk_counts_add(sk_counts* counts, const char* group, uint64_t collectives);

/* The exit status for a program that ends on SK_ERROR_PREEMPTED. It is EX_TEMPFAIL. */
enum { SK_EXIT_PREEMPTED = 75 };

enum { SK_LOG_INFO = 1, SK_LOG_WARNING = 2, SK_LOG_ERROR = 3 };

enum {
  /* It takes its collectives through the gates of gate.h, which then count them. Its streams last
   * as long as the keeper, and any thread may ask for `current_stream`. On all ranks or none. */
  SK_TRAINER_GATED = 1,
  /* Some of its first fences fail if the ranks' SK_PART_STEPPED differ. On all ranks or none. */
  SK_TRAINER_STEPPED = 2,
  SK_TRAINER_FINGERPRINTS = 4
};

/* What a trainer lends its keeper. Only `describe` is required, and `all_gather` if there are
 * several ranks. A token is any number but 0; core hands each to `release` once. */
typedef struct sk_trainer {
  uint32_t struct_size;
  uint32_t rank;
  uint32_t ranks;
  uint32_t reserved;
  void* context;
  /* Fills `all` with the `bytes` of every rank's `mine`. Called only by sk_keeper_create. */
  sk_error* (*all_gather)(void* context, const void* mine, uint64_t bytes, void* all);
  /* Copies what moves on between steps: random streams, data position, buffers. */
  sk_error* (*keep)(void* context, uint64_t* token);
  /* Adds each of the query's objects, in order, with the parts asked for. The memory described
   * stays valid until the token, if one is set, is released. Must issue no collective. */
  sk_error* (*describe)(void* context, const sk_query* query, sk_state* state, uint64_t* token);
  void (*release)(void* context, uint64_t token);
  /* For a trainer with no gates: adds, for each group that this rank is in, how many collectives it
   * has entered there. Leaves out point-to-point traffic. */
  sk_error* (*count_collectives)(void* context, sk_counts* counts);
  /* Polled on the trainer's thread while it waits. Not 0 ends the wait with an error. */
  uint32_t (*interrupted)(void* context);
  /* Without it, messages go to standard error. */
  void (*log)(void* context, uint32_t level, const char* message);
  /* The cudaStream_t that this thread queues its work on. Without it, the default stream. A trainer
   * with no gates is asked on its own thread only. */
  sk_error* (*current_stream)(void* context, uint32_t device, void** stream);
  /* Writes where the trainer's thread is, such as "train.py:40", in at most `room` bytes with the
   * NUL. For reports of a job that does not advance. */
  sk_error* (*locate)(void* context, char* place, uint64_t room);
  /* For a trainer whose saves need options: makes, on its own thread, a save that the configuration
   * asks for. What a trial writes is thrown away. Without it, as sk_keeper_save with no path. */
  sk_error* (*save)(void* context, uint32_t is_trial);
  /* After how many seconds the trainer's collectives give up, for a warning before they do. */
  double collective_timeout;
  uint64_t flags; /* SK_TRAINER_*, since ABI 1.1 */
  /* Optional, since ABI 1.1: a save has copied what `describe` gave with this token. An error says
   * that some of it has changed meanwhile, and fails the save. */
  sk_error* (*confirm)(void* context, uint64_t token);
} sk_trainer;

/* ---- Receiving state ---- */

/* What a checkpoint or a gather offers this rank. Tensors are whole and have no data. */
typedef struct sk_contents {
  uint32_t struct_size;
  uint32_t ranks; /* that saved it */
  int64_t step;
  uint32_t source_rank; /* whose private state this is */
  uint32_t object_count;
  const sk_object* objects;
  const char* id; /* since ABI 1.1: in sk_read that of the save, and otherwise empty */
} sk_contents;

enum {
  /* For sk_read: of the data files, it verifies only those that have what `prepare` asks for. It
   * does so after that call, and before it writes to any destination. */
  SK_RECEIVER_READS_PART = 1
};

typedef struct sk_receiver {
  uint32_t struct_size;
  uint32_t reserved;
  void* context;
  /* Adds objects whose tensors say where to put what; changes no state. The memory stays valid
   * until the call that took this receiver returns. A load may offer its objects in parts. */
  sk_error* (*prepare)(void* context, const sk_contents* contents, sk_state* destinations);
  /* Optional, for loads: the tensors are in place, so apply the values and SK_REPAIR_*. */
  sk_error* (*finish)(void* context, const char* object, uint32_t repairs);
  /* Optional, since ABI 1.1: a live job has taken the checkpoint away, so forget all offers so far;
   * those of a newer one follow. Without it, the load or the read fails at that point. */
  sk_error* (*begin_again)(void* context);
  uint64_t flags; /* SK_RECEIVER_*, since ABI 1.1 */
  /* Optional, since ABI 1.1: as in sk_trainer, for sk_read while it waits for a server. */
  uint32_t (*interrupted)(void* context);
} sk_receiver;

/* ---- The keeper ---- */

typedef struct sk_config {
  uint32_t struct_size;
  uint32_t reserved;
  /* At most one of these. With neither: $SHARDKEEP_CONFIG, ./shardkeep.toml, the defaults. */
  const char* path;
  const char* json; /* the same tables and keys as the TOML file */
} sk_config;

/* All ranks. */
SK_EXPORT sk_error* sk_keeper_create(const sk_config* config, const sk_trainer* trainer,
                                     sk_keeper** keeper);

/* Adds to the tracked objects, after checking that a strategy can save each. The first optimizer
 * counts the job's steps. */
SK_EXPORT sk_error* sk_keeper_track(sk_keeper* keeper, const char* const* objects, uint64_t count);

/* Any thread: whether the ranks have given different `names_hash`es for that model, which must then
 * be described with SK_OBJECT_SPLIT. sk_keeper_track waits up to 5 s for the other ranks' hashes,
 * so ask after it, and track the model again if so. Since ABI 1.1. */
SK_EXPORT uint32_t sk_keeper_is_split(const sk_keeper* keeper, const char* model);

/* Before an optimizer's step: holds the rank until its pieces are copied. With a NULL optimizer
 * it holds the rank likewise, but no step begins. With several ranks and no gates it also waits for
 * the work that is queued on a GPU. */
SK_EXPORT sk_error* sk_keeper_fence(sk_keeper* keeper, const char* optimizer);

/* After each attempted step, skipped or not. Counts it and makes a mark that is too early for
 * other ranks to read this one at. */
SK_EXPORT sk_error* sk_keeper_end_step(sk_keeper* keeper, const char* optimizer);

/* At the end of the loop body, on all ranks: this rank may be read from here on. */
SK_EXPORT sk_error* sk_keeper_mark(sk_keeper* keeper);

/* Where a trainer is, for sk_keeper_save_if_due. */
enum {
  SK_PLACE_BETWEEN_STEPS = 0,
  /* At the end of the last loop body, so a signal gives a save but no stop. */
  SK_PLACE_AFTER_LAST_STEP = 1,
  /* Some time after that. Only checkpoint.every_steps counts, a rank waits for the others as in
   * closing, and there is a warning in place of the save if the first model has changed. */
  SK_PLACE_AT_END = 2
};

/* A save that the configuration asks for is made in the first of these after its step: the mark,
 * this call, or the next step's fence, which takes what moves on between steps as the step left it.
 * So each of them may fail as a save does, or with SK_ERROR_PREEMPTED. All ranks. */
SK_EXPORT sk_error* sk_keeper_save_if_due(sk_keeper* keeper, uint32_t place);

/* Whether checkpoint.every_steps asks for a save that is yet to be made. */
SK_EXPORT uint32_t sk_keeper_is_due(const sk_keeper* keeper);

/* The signals on which the job saves and stops, with bit N for signal N. */
SK_EXPORT uint64_t sk_keeper_signals(const sk_keeper* keeper);

enum {
  SK_SETTING_SAVES_UNASKED = 1,
  SK_SETTING_LAZY = 2,
  SK_SETTING_JOINT_FILES = 4,
  SK_SETTING_REREAD_STREAMS = 8
};

/* What an adapter needs of the configuration. Since ABI 1.1. */
typedef struct sk_settings {
  uint32_t struct_size;
  uint32_t flags;      /* SK_SETTING_* */
  uint64_t pool_bytes; /* of checkpoint.pool_mib; 0 if that is not set */
} sk_settings;

SK_EXPORT void sk_keeper_settings(const sk_keeper* keeper, sk_settings* settings);

/* For a rank's worker process, which a launcher signals too: from now on these signals end it, with
 * status 0, only if `rank_process` sent them. */
SK_EXPORT void sk_shelter_process(uint64_t signals, int64_t rank_process);

/* Any rank or all: takes a run's directory for this job, or fails if another live one has it. NULL
 * means checkpoint.dir. Saves, and loads with no path, do that themselves. */
SK_EXPORT sk_error* sk_keeper_claim(sk_keeper* keeper, const char* directory);

/* One rank, once its saves are over: removes a checkpoint with all that is in its folder, on a disk
 * or in a bucket. It is whole or absent at every moment. Nothing happens if there is none. Since
 * ABI 1.1. */
SK_EXPORT sk_error* sk_keeper_remove(sk_keeper* keeper, const char* checkpoint);

/* Any rank: whether SK_SAVE_ONE_FILE works for that path, as it does on all but a mounted bucket
 * that cannot rename a file. Since ABI 1.1. */
SK_EXPORT sk_error* sk_keeper_takes_one_file(sk_keeper* keeper, const char* path, uint32_t* answer);

/* Any rank: gives a number to the saves that follow, until the next step or load. The lowest rank's
 * counts. One that is not finite is left out. */
SK_EXPORT sk_error* sk_keeper_set_metric(sk_keeper* keeper, const char* name, double value);

/* For a trainer with state on a GPU that counts collectives itself: call it before queuing one that
 * may follow a change of that state, as on entering a forward. A peer is read after the last such
 * place that no caller is short of. It may be called within another call. */
SK_EXPORT sk_error* sk_keeper_note_stream(sk_keeper* keeper);

SK_EXPORT sk_error* sk_keeper_step(const sk_keeper* keeper, int64_t* step);

/* All ranks, between steps: sets an optimizer's count, for state that the trainer loaded itself. */
SK_EXPORT sk_error* sk_keeper_set_steps(sk_keeper* keeper, const char* optimizer, int64_t steps);

/* Any rank or all. A NULL path means <checkpoint.dir>/checkpoint-<step>. `saving` may be NULL.
 * Also fails, with this save under way, if an earlier one failed and nobody waited for it. */
SK_EXPORT sk_error* sk_keeper_save(sk_keeper* keeper, const char* path, sk_saving** saving);

/* The ranks that made one call together. */
typedef struct sk_callers {
  uint32_t struct_size;
  uint32_t count;
  uint32_t lowest;
  uint32_t reserved;
  uint64_t flags;
} sk_callers;

enum {
  /* For `attach`: in the place of a model's safetensors file, this rank may leave an order. That is
   * a file with SK_ORDER_START and then {"object": name, "max_file_bytes": size}, and perhaps a
   * "submodule", or "is_adapter": true for a file that gets no index. All ranks then write the file
   * as an export would have it, and the checkpoint has those weights nowhere else. The object's
   * layout must keep each tensor's elements in order. */
  SK_CALLERS_MAY_ORDER = 1
};
#define SK_ORDER_START "Shardkeep writes these weights after the save hook.\n"

enum {
  /* The path is a directory, and the save becomes checkpoint_N in it, with N above any there. */
  SK_SAVE_NUMBERED = 1,
  /* Returns once the checkpoint is committed, unless checkpoint.asynchronous is set. For a URL, the
   * commit in checkpoint.local_dir will do. */
  SK_SAVE_AWAITED = 2,
  /* The checkpoint is one file, which all ranks write. It is never pruned, and `attach` may write
   * no files for it. Since ABI 1.1. */
  SK_SAVE_ONE_FILE = 4
};

typedef struct sk_save_options {
  uint32_t struct_size;
  uint32_t flags;       /* SK_SAVE_* */
  const char* path;     /* as for sk_keeper_save */
  int64_t least_number; /* for SK_SAVE_NUMBERED */
  int64_t keep;         /* if not 0, stands for checkpoint.keep */
  const char* spared;   /* optional: a checkpoint that counts as kept, whatever its age */
  void* context;
  /* Optional. Runs on each caller's thread, before the state is taken. What it writes in
   * `directory` commits with the checkpoint; if it fails, nothing does. The callers that can see
   * the checkpoint's place share it. It may gather, export and call the roll. */
  sk_error* (*attach)(void* context, const char* directory, const sk_callers* callers);
} sk_save_options;

/* Like sk_keeper_save, for a framework's own save. Calls join only others of this function. */
SK_EXPORT sk_error* sk_keeper_save_with(sk_keeper* keeper, const sk_save_options* options,
                                        sk_saving** saving);

/* Any rank or all: tells which ranks make this call, with this topic, at this place. */
SK_EXPORT sk_error* sk_keeper_call_roll(sk_keeper* keeper, const char* topic, sk_callers* callers);

/* Which state of one object to take. */
typedef struct sk_selection {
  uint32_t struct_size;
  uint32_t pattern_count;
  const char* object;
  /* Shell patterns for tensor names, less the object's. None selects everything. */
  const char* const* patterns;
  uint64_t max_file_bytes; /* of an export; 0 means 5 GB */
} sk_selection;

/* Any rank or all: hands the receiver whole tensors. */
SK_EXPORT sk_error* sk_keeper_gather(sk_keeper* keeper, const sk_selection* selection,
                                     const sk_receiver* receiver);

/* Any rank or all: writes whole tensors in Hugging Face's safetensors layout, with
 * `config_json`, unless NULL, as config.json. Returns when the files are on disk. With the pattern
 * "@export", the object's value of that key, if it has one, gives the keys and the configs. */
SK_EXPORT sk_error* sk_keeper_export(sk_keeper* keeper, const sk_selection* selection,
                                     const char* directory, const char* config_json);

/* All ranks. A NULL path means the newest whole checkpoint, and loads nothing if there is no
 * checkpoint at all. A NULL `only` means every tracked object.
 *
 * Since ABI 1.1, the path for one model alone may be that of Hugging Face's safetensors. They are
 * offered with the distributed type "pretrained", and are cast to the destinations' dtypes. A
 * destination may have the value "@sources", a list of keys, each with a source among the stored
 * keys as in an export's layout. */
SK_EXPORT sk_error* sk_keeper_load(sk_keeper* keeper, const char* path, const char* const* only,
                                   uint64_t only_count, const sk_receiver* receiver);

/* All ranks: chooses and verifies a checkpoint as a load would, or fails if there is none. A load
 * of it that comes next does not verify it again. `found` is valid until the keeper's next call. On
 * a rank that cannot see the checkpoint, or if a live job may prune the files of hooks that match
 * the shell pattern `needed`, it is a temporary directory with those and the manifest. That stands
 * for the checkpoint until the next find. */
SK_EXPORT sk_error* sk_keeper_find(sk_keeper* keeper, const char* path, const char* needed,
                                   const char** found);

/* For a keeper that its program has dropped, on a thread of its own, beside the trainer's steps.
 * Returns once no rank can open a request: each has made this call or is closing. Also returns if
 * this keeper is closed, but it must not be destroyed meanwhile. Since ABI 1.1. */
SK_EXPORT sk_error* sk_keeper_wait_until_unneeded(sk_keeper* keeper);

/* Says that this rank trains no more, so others may read it. Does not wait. Call it before the
 * process group is destroyed, unless the keeper is closed by then. */
SK_EXPORT sk_error* sk_keeper_begin_close(sk_keeper* keeper);

/* Serves the other ranks until they close too, and reports a failed save that nobody waited for.
 * With a `failure`, the reason why this rank leaves, it fails pending saves and does not wait. */
SK_EXPORT sk_error* sk_keeper_close(sk_keeper* keeper, const char* failure);

/* Leaves as on a failure if the keeper is still open. No callback runs afterwards. */
SK_EXPORT void sk_keeper_destroy(sk_keeper* keeper);

/* A saving may outlive its keeper, and any thread may use it. */
SK_EXPORT const char* sk_saving_path(const sk_saving* saving);
SK_EXPORT uint32_t sk_saving_done(const sk_saving* saving);
/* Returns once the checkpoint is committed and durable. The message of an error says whether it is
 * there all the same. Through checkpoint.local_dir, a later checkpoint may have taken its place,
 * whose path sk_saving_path then gives. */
SK_EXPORT sk_error* sk_saving_wait(sk_saving* saving);
/* Waits only for the commit in checkpoint.local_dir, if the save goes through that. Since ABI 1.1.
 */
SK_EXPORT sk_error* sk_saving_wait_locally(sk_saving* saving);

typedef struct sk_save_report {
  uint32_t struct_size;
  uint32_t reserved;
  uint64_t bytes;         /* of all ranks' data files, linked ones included */
  double blocked_seconds; /* for which the call, and the next fence, held this rank */
  double total_seconds;   /* from this rank's call to the commit */
} sk_save_report;

/* Fills the report and returns 1 once the checkpoint is committed, and otherwise returns 0. */
SK_EXPORT uint32_t sk_saving_report(const sk_saving* saving, sk_save_report* report);

SK_EXPORT void sk_saving_destroy(sk_saving* saving);

/* Verifies a checkpoint and reads it with no keeper. With a rank that is not negative, that
 * rank's own state is offered too. In a run's directory it takes the newest, and fails if that
 * is damaged, or if a damaged one may be the newest. */
SK_EXPORT sk_error* sk_read(const char* path, int64_t rank, const sk_receiver* receiver);

/* Copies a local folder to a URL, for a model that a library's own code has saved. It replaces the
 * weights of an earlier export there. Since ABI 1.1. */
SK_EXPORT sk_error* sk_upload_folder(const char* folder, const char* url);

#ifdef __cplusplus
}
#endif

#endif
