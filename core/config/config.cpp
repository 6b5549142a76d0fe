#include "config/config.h"

#include <toml++/toml.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "shardkeep/plugin.h"
#include "state/precision.h"
#include "system/signals.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxFileBytes = 1 << 20;
constexpr std::int64_t kMinPoolMib = 4;
constexpr std::int64_t kMaxPoolMib = std::int64_t{1} << 30;
constexpr double kMaxDuration = 1e9;

// One key's value, with what is needed to complain about it.
class Setting {
 public:
  Setting(const toml::node& node, std::string key, std::string place, const Path& base)
      : node_(node), key_(std::move(key)), place_(std::move(place)), base_(base) {}

  const toml::node& node() const { return node_; }

  [[noreturn]] void refuse(std::string_view expected) const {
    std::ostringstream given;
    node_.visit([&](const auto& value) { given << value; });
    throw Error(SK_ERROR_CONFIG, "{}: {} must be {}, not {}", place_, key_, expected,
                node_.is_table() ? "a table" : given.str());
  }

  std::string text() const {
    if (!node_.is_string() || node_.as_string()->get().empty()) refuse("a string with some text");
    return node_.as_string()->get();
  }

  std::int64_t integer(std::int64_t least, std::int64_t most, std::string_view expected) const {
    const auto value = node_.is_number() ? node_.value<std::int64_t>() : std::nullopt;
    if (!value || *value < least || *value > most) refuse(expected);
    return *value;
  }

  bool boolean() const {
    if (!node_.is_boolean()) refuse("true or false, without quotes");
    return node_.value_or(false);
  }

  double duration(std::string_view unit) const {
    const double amount = node_.is_number() ? node_.value_or(0.0) : 0.0;
    if (!(amount > 0)) refuse(fmt::format("a number of {} above 0", unit));
    return std::min(amount, kMaxDuration);
  }

  Path path() const {
    std::string given = text();
    // "runs\new" has a line break in it, which nobody means.
    if (std::any_of(given.begin(), given.end(), [](unsigned char c) { return c < ' '; })) {
      refuse("a path without control characters (separate folders with /)");
    }
    check_local_path(given);
    const char* home = std::getenv("HOME");
    if (home != nullptr && (given == "~" || given.starts_with("~/"))) given.replace(0, 1, home);
    return absolute_path(base_ / given);
  }

  std::vector<Path> paths() const {
    if (node_.is_string()) return {path()};
    if (!node_.is_array()) refuse("a list of paths");
    std::vector<Path> all;
    for (const toml::node& item : *node_.as_array()) {
      all.push_back(Setting(item, "each of " + key_, place_, base_).path());
    }
    return all;
  }

  Names texts() const {
    if (node_.is_string()) return {text()};
    if (!node_.is_array()) refuse("a list of names");
    Names all;
    for (const toml::node& item : *node_.as_array()) {
      all.push_back(Setting(item, "each of " + key_, place_, base_).text());
    }
    return all;
  }

 private:
  const toml::node& node_;
  std::string key_;
  std::string place_;
  const Path& base_;
};

Option read_option(std::string_view key, const toml::node& node) {
  std::ostringstream json;
  json << toml::json_formatter(node);
  Option option{.key = std::string(key), .type = SK_OPTION_JSON, .text = json.str()};
  if (const auto* boolean = node.as_boolean()) {
    option.type = SK_OPTION_BOOLEAN;
    option.integer = boolean->get() ? 1 : 0;
  } else if (const auto* integer = node.as_integer()) {
    option.type = SK_OPTION_INTEGER;
    option.integer = integer->get();
  } else if (const auto* real = node.as_floating_point()) {
    option.type = SK_OPTION_REAL;
    option.real = real->get();
  } else if (const auto* text = node.as_string()) {
    option.type = SK_OPTION_STRING;
    option.text = text->get();
  }
  return option;
}

std::vector<int> read_signals(const Setting& setting) {
  constexpr std::string_view kExpected =
      "true, false, or names among SIGTERM, SIGUSR1, SIGUSR2, SIGHUP and SIGXCPU";
  if (setting.node().is_boolean()) {
    return setting.boolean() ? std::vector{SIGUSR1, SIGTERM} : std::vector<int>();
  }
  if (!setting.node().is_string() && !setting.node().is_array()) setting.refuse(kExpected);
  std::set<int> signals;
  for (const std::string& given : setting.texts()) {
    const auto& known = preemption_signals();
    const auto found = std::find_if(known.begin(), known.end(), [&](const auto& signal) {
      const std::string name = fold_name(signal.first);
      return name == fold_name(given) || name == "sig" + fold_name(given);
    });
    if (found == known.end()) setting.refuse(kExpected);
    signals.insert(found->second);
  }
  return {signals.begin(), signals.end()};
}

std::int64_t read_count(const Setting& setting) {
  return setting.integer(1, INT64_MAX, "a whole number from 1");
}

void check_best(const toml::table& root, const std::string& source) {
  const auto has = [&](const char* key) { return static_cast<bool>(root["checkpoint"][key]); };
  if (has("keep_best") == has("metric") && has("metric") == has("best")) return;
  throw Error(SK_ERROR_CONFIG,
              "{}: keep_best, metric and best go together under [checkpoint], as in keep_best = 2, "
              "metric = \"loss\", best = \"lowest\"",
              source);
}

struct Key {
  std::string_view table;
  std::string_view name;
  void (*read)(const Setting&, Config&);
};

constexpr std::array kKeys{
    Key{"strategy", "name", [](const Setting& s, Config& c) { c.strategy = fold_name(s.text()); }},
    Key{"strategy", "plugin_dirs", [](const Setting& s, Config& c) { c.plugin_dirs = s.paths(); }},
    Key{"strategy", "options",
        [](const Setting& s, Config& c) {
          if (!s.node().is_table()) s.refuse("a table");
          for (const auto& [key, node] : *s.node().as_table()) {
            c.options.push_back(read_option(key.str(), node));
          }
        }},
    Key{"strategy", "units", [](const Setting& s, Config& c) { c.units = s.texts(); }},
    Key{"strategy", "unit_size",
        [](const Setting& s, Config& c) {
          c.unit_size = s.integer(1, INT64_MAX, "a whole number of elements from 1");
        }},
    Key{"strategy", "compute",
        [](const Setting& s, Config& c) {
          const Precision* found = find_precision(s.node().value_or(std::string()));
          if (found == nullptr) s.refuse(R"("bf16", "fp16" or "fp32")");
          c.compute_dtype = found->dtype;
        }},
    Key{"checkpoint", "dir",
        [](const Setting& s, Config& c) {
          c.checkpoint_dir = s.path();
          c.names_checkpoint_dir = true;
        }},
    Key{"checkpoint", "keep",
        [](const Setting& s, Config& c) {
          c.retention.newest =
              s.integer(1, INT64_MAX, "a whole number from 1 (leave it out to keep all)");
        }},
    Key{"checkpoint", "keep_best",
        [](const Setting& s, Config& c) { c.retention.best = read_count(s); }},
    Key{"checkpoint", "metric", [](const Setting& s, Config& c) { c.retention.metric = s.text(); }},
    Key{"checkpoint", "best",
        [](const Setting& s, Config& c) {
          const std::map<std::string, bool> ends{
              {"lowest", false}, {"min", false}, {"highest", true}, {"max", true}};
          const auto found = ends.find(fold_name(s.node().value_or(std::string())));
          if (found == ends.end()) s.refuse(R"("lowest" or "highest")");
          c.retention.higher_is_better = found->second;
        }},
    Key{"checkpoint", "keep_every_steps",
        [](const Setting& s, Config& c) { c.retention.every_steps = read_count(s); }},
    Key{"checkpoint", "every_steps",
        [](const Setting& s, Config& c) { c.automatic.every_steps = read_count(s); }},
    Key{"checkpoint", "every_minutes",
        [](const Setting& s, Config& c) { c.automatic.every_minutes = s.duration("minutes"); }},
    Key{"checkpoint", "trial_save",
        [](const Setting& s, Config& c) { c.automatic.trial = s.boolean(); }},
    Key{"checkpoint", "save_on_signal",
        [](const Setting& s, Config& c) { c.automatic.signals = read_signals(s); }},
    Key{"checkpoint", "verify_hook_files",
        [](const Setting& s, Config& c) { c.verifies_hook_files = s.boolean(); }},
    Key{"checkpoint", "trust_fsync",
        [](const Setting& s, Config& c) { c.trusts_fsync = s.boolean(); }},
    Key{"checkpoint", "check_replicas",
        [](const Setting& s, Config& c) { c.checks_replicas = s.boolean(); }},
    Key{"checkpoint", "snapshot",
        [](const Setting& s, Config& c) {
          const std::string mode = fold_name(s.node().value_or(std::string()));
          if (mode != "copy" && mode != "lazy") s.refuse(R"("copy" or "lazy")");
          c.lazy = mode == "lazy";
        }},
    Key{"checkpoint", "asynchronous",
        [](const Setting& s, Config& c) { c.asynchronous = s.boolean(); }},
    Key{"checkpoint", "pool_mib",
        [](const Setting& s, Config& c) {
          c.pool_mib = s.integer(kMinPoolMib, kMaxPoolMib, "a whole number of MiB from 4 to 2^30");
        }},
    Key{"control", "timeout",
        [](const Setting& s, Config& c) { c.timeout_seconds = s.duration("seconds"); }},
    Key{"control", "gate", [](const Setting& s, Config& c) { c.gate = s.boolean(); }},
    Key{"control", "interface", [](const Setting& s, Config& c) { c.interface = s.text(); }},
    Key{"control", "port",
        [](const Setting& s, Config& c) {
          c.port = static_cast<int>(s.integer(1, UINT16_MAX, "a whole number from 1 to 65535"));
        }},
};

// What to write instead of `name`, found in `table` ("" at the top).
std::string suggest(std::string_view table, std::string_view name) {
  Names candidates;
  for (const Key& key : kKeys) {
    if (key.table == table) candidates.emplace_back(key.name);
    if (table.empty()) candidates.emplace_back(key.table);
  }
  for (const Key& key : kKeys) candidates.emplace_back(key.name);
  const std::string best = nearest(name, candidates);
  for (const Key& key : kKeys) {
    if (key.name != best) continue;
    return key.table == table ? fmt::format("'{}'", best)
                              : fmt::format("'{}' under [{}]", best, key.table);
  }
  return fmt::format("[{}]", best);
}

Config read_tables(const toml::table& root, const std::string& source, const Path& base) {
  const auto place_of = [&](const toml::key& key) {
    const auto line = key.source().begin.line;
    return line > 0 ? fmt::format("{}, line {}", source, line) : source;
  };
  Config config;
  config.source = source;
  for (const auto& entry : root) {
    const std::string_view table = entry.first.str();
    if (std::none_of(kKeys.begin(), kKeys.end(), [&](const Key& k) { return k.table == table; })) {
      throw Error(SK_ERROR_CONFIG, "{}: unknown key '{}'; did you mean {}?", place_of(entry.first),
                  table, suggest("", table));
    }
    if (!entry.second.is_table()) {
      Setting(entry.second, std::string(table), place_of(entry.first), base)
          .refuse(fmt::format("a table, written [{}]", table));
    }
    for (const auto& [given, node] : *entry.second.as_table()) {
      const std::string_view name = given.str();
      const auto* key = std::find_if(kKeys.begin(), kKeys.end(), [&](const Key& known) {
        return known.table == table && known.name == name;
      });
      if (key == kKeys.end()) {
        throw Error(SK_ERROR_CONFIG, "{}: unknown key '{}' in [{}]; did you mean {}?",
                    place_of(given), name, table, suggest(table, name));
      }
      key->read(Setting(node, fmt::format("{}.{}", table, name), place_of(given), base), config);
    }
  }
  check_best(root, source);
  if (config.strategy == kAutoStrategy && !config.options.empty()) {
    throw Error(SK_ERROR_CONFIG,
                "{}: [strategy.options] sets '{}', but no strategy is named to take it; set name "
                "under [strategy]",
                source, config.options.front().key);
  }
  return config;
}

// Hands `add` the TOML node for a JSON value. Null, which TOML lacks, stands for a key left out.
void convert(const Json& json, const std::function<void(toml::node&&)>& add) {
  if (json.is_object()) {
    toml::table table;
    for (const auto& item : json.items()) {
      convert(item.value(), [&](toml::node&& node) { table.insert(item.key(), std::move(node)); });
    }
    add(std::move(table));
  } else if (json.is_array()) {
    toml::array array;
    for (const Json& item : json) {
      convert(item, [&](toml::node&& node) { array.push_back(std::move(node)); });
    }
    add(std::move(array));
  } else if (json.is_string()) {
    add(toml::value<std::string>(json.get<std::string>()));
  } else if (json.is_boolean()) {
    add(toml::value<bool>(json.get<bool>()));
  } else if (const auto integer = to_integer<std::int64_t>(json)) {
    add(toml::value<std::int64_t>(*integer));
  } else if (json.is_number()) {
    add(toml::value<double>(json.get<double>()));
  }
}

}  // namespace

Config read_config_file(FileSystem& files, const Path& path) {
  std::string text;
  try {
    text = read_whole_file(files, path, kMaxFileBytes);
  } catch (const Error& error) {
    throw Error(SK_ERROR_CONFIG, "cannot read the configuration: {}", error.what());
  }
  try {
    return read_tables(toml::parse(text), path.string(),
                       std::filesystem::absolute(path).parent_path());
  } catch (const toml::parse_error& error) {
    throw Error(SK_ERROR_CONFIG, "{}, line {}: not valid TOML in UTF-8: {}", path.string(),
                error.source().begin.line, error.description());
  }
}

Config read_config_json(std::string_view json) {
  Config config;
  convert(parse_json(json, SK_ERROR_CONFIG), [&](toml::node&& root) {
    if (!root.is_table()) throw Error(SK_ERROR_CONFIG, "{} must be a table", config.source);
    config = read_tables(*root.as_table(), config.source, std::filesystem::current_path());
  });
  return config;
}

Config read_default_config(FileSystem& files) {
  const char* named = std::getenv("SHARDKEEP_CONFIG");
  if (named != nullptr && *named != '\0') {
    try {
      return read_config_file(files, named);
    } catch (const Error& error) {
      throw error.within("$SHARDKEEP_CONFIG");
    }
  }
  const Path usual = "shardkeep.toml";
  return files.status(usual) ? read_config_file(files, usual) : Config{};
}

}  // namespace shardkeep
