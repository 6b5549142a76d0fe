// shardkeep/trainer.h: checks arguments, and turns exceptions into errors.
#include "api/handles.h"
#include "base/given.h"
#include "export/uploaded_folder.h"
#include "keeper/keeper.h"
#include "reading/read.h"
#include "shardkeep/trainer.h"
#include "state/abi_state.h"
#include "store/any/any_store.h"

namespace shardkeep {
namespace {

template <typename T>
std::optional<T> unless_null(const char* text) {
  return text != nullptr ? std::optional<T>(text) : std::nullopt;
}

Names to_names(const char* const* names, std::uint64_t count) {
  Names all;
  for (std::uint64_t i = 0; i < count; ++i) {
    all.emplace_back(required(required(names, "names")[i], "a name"));
  }
  return all;
}

sk_receiver to_receiver(const sk_receiver* given) {
  const sk_receiver receiver = read_given(required(given, "receiver"));
  required(receiver.prepare, "receiver.prepare");
  return receiver;
}

Selection to_selection(const sk_selection* given) {
  const sk_selection selection = read_given(required(given, "selection"));
  return {required(selection.object, "selection.object"),
          to_names(selection.patterns, selection.pattern_count), selection.max_file_bytes};
}

sk_callers to_abi(const std::vector<int>& ranks) {
  auto callers = make_sized<sk_callers>();
  callers.count = static_cast<std::uint32_t>(ranks.size());
  callers.lowest = static_cast<std::uint32_t>(ranks.front());
  return callers;
}

SaveOptions to_save_options(const sk_save_options* source) {
  const sk_save_options given = read_given(required(source, "options"));
  if (given.least_number < 0 || given.keep < 0) {
    throw Error(SK_ERROR_CALL,
                "neither a checkpoint's number nor how many to keep can be negative");
  }
  SaveOptions options{.path = unless_null<Path>(given.path),
                      .keep = given.keep,
                      .spared = unless_null<Path>(given.spared),
                      .awaited = (given.flags & SK_SAVE_AWAITED) != 0,
                      .is_bundle = (given.flags & SK_SAVE_ONE_FILE) != 0};
  if ((given.flags & SK_SAVE_NUMBERED) != 0) options.least_number = given.least_number;
  options.attach = [given](const Path& directory, const std::vector<int>& ranks,
                           bool takes_orders) {
    sk_callers callers = to_abi(ranks);
    if (takes_orders) callers.flags = SK_CALLERS_MAY_ORDER;
    if (given.attach == nullptr) return;
    throw_if_failed(given.attach(given.context, directory.c_str(), &callers));
  };
  return options;
}

Config read_config(const sk_config* given) {
  const sk_config config = given != nullptr ? read_given(given) : sk_config{};
  if (config.path != nullptr && config.json != nullptr) {
    throw Error(SK_ERROR_CALL, "sk_config has both a path and JSON");
  }
  if (config.json != nullptr) return read_config_json(config.json);
  if (config.path != nullptr) return read_config_file(posix_file_system(), config.path);
  return read_default_config(posix_file_system());
}

UrlSettings url_settings_of(const Config& config) {
  return {config.plugin_dirs, config.timeout_seconds};
}

UrlSettings default_url_settings() { return url_settings_of(read_config(nullptr)); }

}  // namespace
}  // namespace shardkeep

using namespace shardkeep;

struct sk_saving : ProcessBound<Saving> {
  using ProcessBound::ProcessBound;
};

const char* sk_version() { return SHARDKEEP_VERSION; }

sk_error* sk_error_create(uint32_t code, const char* message) {
  return create_error(code, message);
}

uint32_t sk_error_code(const sk_error* error) { return error->code; }

const char* sk_error_message(const sk_error* error) { return error->message.c_str(); }

void sk_error_destroy(sk_error* error) { destroy_error(error); }

sk_error* sk_state_add(sk_state* state, const sk_object* object) {
  return catch_errors([&] {
    required(state, "state")->objects.push_back(object_from_abi(required(object, "object")));
  });
}

sk_error* sk_counts_add(sk_counts* counts, const char* group, uint64_t collectives) {
  return catch_errors([&] {
    required(counts, "counts")->counts[required(group, "group")] =
        static_cast<std::int64_t>(collectives);
  });
}

sk_error* sk_keeper_create(const sk_config* config, const sk_trainer* trainer, sk_keeper** keeper) {
  return catch_errors([&] {
    required(keeper, "keeper");
    const auto settings = std::make_shared<UrlSettings>();
    const auto read = [&] {
      Config given = read_config(config);
      *settings = url_settings_of(given);
      return given;
    };
    *keeper = new sk_keeper(
        std::make_unique<Keeper>(std::make_shared<AnyStore>([settings] { return *settings; }), read,
                                 Trainer(required(trainer, "trainer"))));
  });
}

sk_error* sk_keeper_track(sk_keeper* keeper, const char* const* objects, uint64_t count) {
  return catch_errors([&] { (*required(keeper, "keeper"))->track(to_names(objects, count)); });
}

uint32_t sk_keeper_is_split(const sk_keeper* keeper, const char* model) {
  return !keeper->is_forked() && (*keeper)->is_split(model) ? 1 : 0;
}

sk_error* sk_keeper_fence(sk_keeper* keeper, const char* optimizer) {
  return catch_errors(
      [&] { (*required(keeper, "keeper"))->fence(unless_null<std::string>(optimizer)); });
}

sk_error* sk_keeper_end_step(sk_keeper* keeper, const char* optimizer) {
  return catch_errors(
      [&] { (*required(keeper, "keeper"))->end_step(required(optimizer, "optimizer")); });
}

sk_error* sk_keeper_mark(sk_keeper* keeper) {
  return catch_errors([&] { (*required(keeper, "keeper"))->mark(); });
}

sk_error* sk_keeper_save_if_due(sk_keeper* keeper, uint32_t place) {
  return catch_errors([&] {
    if (place > SK_PLACE_AT_END) throw Error(SK_ERROR_CALL, "there is no place {}", place);
    if (!required(keeper, "keeper")->is_forked()) (*keeper)->save_if_due(place);
  });
}

uint32_t sk_keeper_is_due(const sk_keeper* keeper) {
  return !keeper->is_forked() && keeper->unchecked().is_due() ? 1 : 0;
}

void sk_shelter_process(uint64_t signals, int64_t rank_process) {
  for (const auto& [name, signal] : preemption_signals()) {
    if ((signals >> signal & 1) != 0) obey_only(signal, static_cast<pid_t>(rank_process));
  }
}

sk_error* sk_keeper_claim(sk_keeper* keeper, const char* directory) {
  return catch_errors([&] { (*required(keeper, "keeper"))->claim(unless_null<Path>(directory)); });
}

sk_error* sk_keeper_remove(sk_keeper* keeper, const char* checkpoint) {
  return catch_errors(
      [&] { (*required(keeper, "keeper"))->remove(required(checkpoint, "checkpoint")); });
}

sk_error* sk_keeper_takes_one_file(sk_keeper* keeper, const char* path, uint32_t* answer) {
  return catch_errors([&] {
    required(answer, "answer");
    *answer = (*required(keeper, "keeper"))->takes_bundle(required(path, "path")) ? 1 : 0;
  });
}

uint64_t sk_keeper_signals(const sk_keeper* keeper) {
  uint64_t signals = 0;
  for (const int signal : keeper->unchecked().config().automatic.signals)
    signals |= uint64_t{1} << signal;
  return signals;
}

void sk_keeper_settings(const sk_keeper* keeper, sk_settings* settings) {
  const Config& config = keeper->unchecked().config();
  settings->flags = (config.automatic.is_on() ? SK_SETTING_SAVES_UNASKED : 0) |
                    (config.lazy ? SK_SETTING_LAZY : 0) |
                    (config.writes_joint_files.value_or(false) ? SK_SETTING_JOINT_FILES : 0) |
                    (config.rereads_streams ? SK_SETTING_REREAD_STREAMS : 0);
  settings->pool_bytes = static_cast<std::uint64_t>(config.pool_mib) << 20;
}

sk_error* sk_keeper_set_metric(sk_keeper* keeper, const char* name, double value) {
  return catch_errors(
      [&] { (*required(keeper, "keeper"))->set_metric(required(name, "name"), value); });
}

sk_error* sk_keeper_note_stream(sk_keeper* keeper) {
  return catch_errors([&] { (*required(keeper, "keeper"))->note_stream(); });
}

sk_error* sk_keeper_step(const sk_keeper* keeper, int64_t* step) {
  return catch_errors([&] { *required(step, "step") = (*required(keeper, "keeper"))->step(); });
}

sk_error* sk_keeper_set_steps(sk_keeper* keeper, const char* optimizer, int64_t steps) {
  return catch_errors(
      [&] { (*required(keeper, "keeper"))->set_steps(required(optimizer, "optimizer"), steps); });
}

sk_error* sk_keeper_save(sk_keeper* keeper, const char* path, sk_saving** saving) {
  return catch_errors([&] {
    auto started =
        std::make_unique<Saving>((*required(keeper, "keeper"))->save({unless_null<Path>(path)}));
    if (saving != nullptr) *saving = new sk_saving(std::move(started));
  });
}

sk_error* sk_keeper_save_with(sk_keeper* keeper, const sk_save_options* options,
                              sk_saving** saving) {
  return catch_errors([&] {
    auto started =
        std::make_unique<Saving>((*required(keeper, "keeper"))->save(to_save_options(options)));
    if (saving != nullptr) *saving = new sk_saving(std::move(started));
  });
}

sk_error* sk_keeper_call_roll(sk_keeper* keeper, const char* topic, sk_callers* callers) {
  return catch_errors([&] {
    required(callers, "callers");
    const sk_callers found =
        to_abi((*required(keeper, "keeper"))->call_roll(required(topic, "topic")));
    callers->count = found.count;
    callers->lowest = found.lowest;
  });
}

sk_error* sk_keeper_gather(sk_keeper* keeper, const sk_selection* selection,
                           const sk_receiver* receiver) {
  return catch_errors([&] {
    (*required(keeper, "keeper"))->gather(to_selection(selection), to_receiver(receiver));
  });
}

sk_error* sk_keeper_export(sk_keeper* keeper, const sk_selection* selection, const char* directory,
                           const char* config_json) {
  return catch_errors([&] {
    (*required(keeper, "keeper"))
        ->export_to(to_selection(selection), required(directory, "directory"),
                    config_json != nullptr ? config_json : "");
  });
}

sk_error* sk_keeper_load(sk_keeper* keeper, const char* path, const char* const* only,
                         uint64_t only_count, const sk_receiver* receiver) {
  return catch_errors([&] {
    std::optional<Names> names;
    if (only != nullptr) names = to_names(only, only_count);
    (*required(keeper, "keeper"))->load(unless_null<Path>(path), names, to_receiver(receiver));
  });
}

sk_error* sk_keeper_find(sk_keeper* keeper, const char* path, const char* needed,
                         const char** found) {
  return catch_errors([&] {
    required(found, "found");
    *found = (*required(keeper, "keeper"))
                 ->find(unless_null<Path>(path), needed != nullptr ? needed : "")
                 .c_str();
  });
}

sk_error* sk_keeper_wait_until_unneeded(sk_keeper* keeper) {
  return catch_errors([&] { (*required(keeper, "keeper"))->wait_until_unneeded(); });
}

sk_error* sk_keeper_begin_close(sk_keeper* keeper) {
  return catch_errors([&] {
    if (!required(keeper, "keeper")->is_forked()) (*keeper)->begin_close();
  });
}

sk_error* sk_keeper_close(sk_keeper* keeper, const char* failure) {
  return catch_errors([&] {
    if (required(keeper, "keeper")->is_forked()) return;
    (*keeper)->close(unless_null<std::string>(failure));
  });
}

void sk_keeper_destroy(sk_keeper* keeper) { delete keeper; }

const char* sk_saving_path(const sk_saving* saving) {
  return (saving->is_forked() ? saving->unchecked().own_path() : saving->unchecked().path())
      .c_str();
}

uint32_t sk_saving_done(const sk_saving* saving) {
  return !saving->is_forked() && saving->unchecked().done() ? 1 : 0;
}

sk_error* sk_saving_wait(sk_saving* saving) {
  return catch_errors([&] { (*required(saving, "saving"))->wait(); });
}

sk_error* sk_saving_wait_locally(sk_saving* saving) {
  return catch_errors([&] { (*required(saving, "saving"))->wait_locally(); });
}

uint32_t sk_saving_report(const sk_saving* saving, sk_save_report* report) {
  const std::optional<SaveReport> found =
      saving->is_forked() ? std::nullopt : saving->unchecked().report();
  if (!found) return 0;
  report->bytes = found->bytes;
  report->blocked_seconds = found->blocked_seconds;
  report->total_seconds = found->total_seconds;
  return 1;
}

void sk_saving_destroy(sk_saving* saving) { delete saving; }

sk_error* sk_upload_folder(const char* folder, const char* url) {
  return catch_errors([&] {
    UrlFiles bucket(default_url_settings);
    const Path target = required(url, "url");
    if (!is_url(target)) throw Error(SK_ERROR_CALL, "{} is no URL; give one", target.string());
    upload_folder(absolute_path(required(folder, "folder")), bucket, Url(target).path());
  });
}

sk_error* sk_read(const char* path, int64_t rank, const sk_receiver* receiver) {
  return catch_errors([&] {
    std::optional<int> own;
    if (rank >= 0) own = static_cast<int>(std::min<int64_t>(rank, INT32_MAX));
    AnyStore store(default_url_settings);
    read_checkpoint(store, absolute_path(required(path, "path")), own, to_receiver(receiver));
  });
}
