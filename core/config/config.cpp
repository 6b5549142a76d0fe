#include "config/config.h"

#include <toml++/toml.h>

#include <cstdlib>
#include <functional>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "config/keys.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxFileBytes = 1 << 20;

void check_companions(const toml::table& root, const std::string& source) {
  const auto has = [&](const char* key) { return static_cast<bool>(root["checkpoint"][key]); };
  if (root["checkpoint"]["local_only"].value_or(false) && !has("local_dir")) {
    throw Error(SK_ERROR_CONFIG, "{}: local_only and local_dir go together under [checkpoint]",
                source);
  }
  if (has("keep_best") == has("metric") && has("metric") == has("best")) return;
  throw Error(SK_ERROR_CONFIG,
              "{}: keep_best, metric and best go together under [checkpoint], as in keep_best = 2, "
              "metric = \"loss\", best = \"lowest\"",
              source);
}

// What to write instead of `name`, found in `table` ("" at the top).
std::string suggest(std::string_view table, std::string_view name) {
  Names candidates;
  for (const Key& key : keys()) {
    if (key.table == table) candidates.emplace_back(key.name);
    if (table.empty()) candidates.emplace_back(key.table);
  }
  for (const Key& key : keys()) candidates.emplace_back(key.name);
  const std::string best = nearest(name, candidates);
  for (const Key& key : keys()) {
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
    if (std::none_of(keys().begin(), keys().end(),
                     [&](const Key& k) { return k.table == table; })) {
      throw Error(SK_ERROR_CONFIG, "{}: unknown key '{}'; did you mean {}?", place_of(entry.first),
                  table, suggest("", table));
    }
    if (!entry.second.is_table()) {
      Setting(entry.second, std::string(table), place_of(entry.first), base)
          .refuse(fmt::format("a table, written [{}]", table));
    }
    for (const auto& [given, node] : *entry.second.as_table()) {
      const std::string_view name = given.str();
      const auto key = std::find_if(keys().begin(), keys().end(), [&](const Key& known) {
        return known.table == table && known.name == name;
      });
      if (key == keys().end()) {
        throw Error(SK_ERROR_CONFIG, "{}: unknown key '{}' in [{}]; did you mean {}?",
                    place_of(given), name, table, suggest(table, name));
      }
      key->read(Setting(node, fmt::format("{}.{}", table, name), place_of(given), base), config);
    }
  }
  check_companions(root, source);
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
