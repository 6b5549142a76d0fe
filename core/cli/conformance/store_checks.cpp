#include "cli/conformance/store_checks.h"

#include <atomic>
#include <numeric>
#include <random>
#include <set>

#include "base/thread.h"
#include "bucket/bucket.h"
#include "bucket/store_plugin.h"
#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "io/shared_library.h"

namespace shardkeep::conformance {
namespace {

// The plugin's bucket, with a prefix that is this check's alone.
struct Trial {
  explicit Trial(const PluginUnderTest& subject)
      : plugin(posix_file_system(), subject.file),
        url(subject.url),
        bucket(plugin.hooks, url, subject.timeout_seconds),
        prefix(fmt::format("{}/{}/", url.key, random_token(8))) {}

  Connection::Entry entry_of(const std::string& name) {
    const std::optional<FileStatus> status = bucket.look_up(prefix + name);
    if (!status) fail_check("look_up does not find '{}', which was written", name);
    return {prefix + name, *status};
  }
  std::string content_of(const std::string& name) {
    const Connection::Entry entry = entry_of(name);
    std::string content(entry.status.size, '\0');
    if (!content.empty()) bucket.read(entry, 0, content.data(), content.size());
    return content;
  }
  std::set<std::string> listed(const std::string& within, bool recurses) {
    std::set<std::string> names;
    for (const auto& [key, status] : bucket.list(prefix + within, recurses)) {
      if (status.is_directory != key.ends_with('/')) fail_check("is_prefix is wrong for {}", key);
      names.insert(key.starts_with(prefix) ? key.substr(prefix.size()) : key);
    }
    return names;
  }

  const StorePlugin plugin;
  const Url url;
  Connection bucket;
  const std::string prefix;
};

void expect(bool holds, const char* otherwise) {
  if (!holds) fail_check(otherwise);
}

bool is_taken_away(const std::function<void()>& action) {
  try {
    action();
    return false;
  } catch (const Error& error) {
    return error.code() == kTakenAway;
  }
}

void for_each_number(int count, const std::function<void(int)>& action) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  share_out(numbers, kParallelRequests, action);
}

Verdict check_objects(Trial& trial) {
  expect(!trial.bucket.look_up(trial.prefix + "a"), "look_up finds what was never written");
  const std::optional<std::string> version = trial.bucket.write(trial.prefix + "a", "abcdef");
  const Connection::Entry entry = trial.entry_of("a");
  expect(entry.status.size == 6, "look_up gives a wrong size");
  expect(entry.status.version == version, "write and look_up give different versions");
  expect(trial.bucket.list(trial.prefix, true).at(0).status == entry.status,
         "list and look_up give different sizes or versions");
  std::string range = "-----";
  trial.bucket.read(entry, 2, range.data() + 1, 3);
  expect(range == "-cde-", "read gives other bytes than those of the range");
  trial.bucket.write(trial.prefix + "empty", "");
  expect(trial.content_of("empty").empty(), "an empty object is not empty");
  for (int time = 0; time < 2; ++time) trial.bucket.remove(trial.prefix + "a");
  expect(!trial.bucket.look_up(trial.prefix + "a"), "look_up finds what was removed");
  return {Outcome::kPassed, "written, read by range and removed"};
}

Verdict check_versions(Trial& trial) {
  trial.bucket.write(trial.prefix + "a", "one");
  const Connection::Entry old = trial.entry_of("a");
  char byte = 0;
  const auto read = [&] { trial.bucket.read(old, 0, &byte, 1); };
  trial.bucket.write(trial.prefix + "a", "two");
  expect(is_taken_away(read), "a read of a replaced version does not fail with SK_ERROR_ABSENT");
  trial.bucket.remove(trial.prefix + "a");
  expect(is_taken_away(read), "a read of a removed object does not fail with SK_ERROR_ABSENT");
  return {Outcome::kPassed, "a read never gets another version's bytes"};
}

Verdict check_conditions(Trial& trial) {
  const std::string key = trial.prefix + "a";
  std::string expected;
  for (int round = 0; round < 2; ++round) {
    std::atomic<int> winners = 0;
    for_each_number(8, [&](int writer) {
      if (trial.bucket.write(key, fmt::format("{}{}", round, writer), expected.c_str())) ++winners;
    });
    if (winners == 8) return {Outcome::kSkipped, "they are ignored, so jobs cannot be kept apart"};
    if (winners != 1) fail_check("{} of 8 writes on one condition have succeeded", winners.load());
    expected = trial.entry_of("a").status.version;
  }
  return {Outcome::kPassed, "one of 8 racing writers wins"};
}

Verdict check_keys(Trial& trial) {
  const std::set<std::string> names{"a b", "a=b", "a+b", "été", "a%20b", "a?b#c&d", "<a>'\""};
  for (const std::string& name : names) trial.bucket.write(trial.prefix + name, name);
  for (const std::string& name : names) {
    if (trial.content_of(name) != name) fail_check("'{}' has another key's bytes", name);
  }
  expect(trial.listed("", true) == names, "list gives other keys than were written");
  return {Outcome::kPassed, "with spaces, signs and accents"};
}

Verdict check_listing(Trial& trial) {
  constexpr int kMany = 1100;
  for (const char* name : {"a", "b/c/d", "b/e", "b2"}) trial.bucket.write(trial.prefix + name, "");
  using Set = std::set<std::string>;
  expect(trial.listed("", false) == Set{"a", "b/", "b2"}, "a list that does not recurse is wrong");
  expect(trial.listed("b/", true) == Set{"b/c/d", "b/e"}, "a list that recurses is wrong");
  expect(trial.listed("c/", false).empty(), "a list of no keys is not empty");
  for_each_number(kMany,
                  [&](int i) { trial.bucket.write(fmt::format("{}c/{}", trial.prefix, i), ""); });
  expect(trial.listed("c/", false).size() == kMany, "a long list is cut short");
  return {Outcome::kPassed, "by prefix, and of 1,100 keys"};
}

Verdict check_parts(Trial& trial) {
  constexpr std::size_t kPart = 5 << 20;
  std::string content(2 * kPart + 1, '\0');
  std::ranges::generate(content, std::minstd_rand());
  const std::string key = trial.prefix + "a";
  trial.bucket.write(key, "old");
  for (const bool finishes : {false, true}) {
    const Connection::Upload upload = trial.bucket.begin_upload(key);
    for_each_number(3, [&](int turn) {
      const std::size_t at = (2 - turn) * kPart;
      const std::string_view part = std::string_view(content).substr(at, kPart);
      trial.bucket.write_part(upload, key, at / kPart, at, std::as_bytes(std::span(part)));
    });
    expect(trial.content_of("a") == "old", "an upload shows before it is finished");
    if (finishes) trial.bucket.finish_upload(upload, key);
  }
  expect(trial.content_of("a") == content,
         "the parts were not joined in the order of their numbers");
  trial.bucket.abort_uploads(key);
  return {Outcome::kPassed, "at once, and shown only when they are finished"};
}

Verdict check_copies(Trial& trial) {
  trial.bucket.write(trial.prefix + "a +é", "one");
  const Connection::Entry source = trial.entry_of("a +é");
  if (!trial.bucket.copy(source, trial.prefix + "b")) return {Outcome::kSkipped, "it has no copy"};
  trial.bucket.write(source.key, "two");
  expect(trial.content_of("b") == "one", "a copy has other bytes than its source had");
  expect(is_taken_away([&] { trial.bucket.copy(source, trial.prefix + "c"); }),
         "a copy of a replaced version does not fail with SK_ERROR_ABSENT");
  return {Outcome::kPassed, "of the version that was asked for"};
}

template <Verdict (*Run)(Trial&)>
Verdict on_trial(const PluginUnderTest& subject) {
  Trial trial(subject);
  return Run(trial);
}

Verdict check_store_loading(const PluginUnderTest& subject) {
  const sk_store hooks = StorePlugin(posix_file_system(), subject.file).hooks;
  if (Url(subject.url).scheme != hooks.scheme) {
    end_check({Outcome::kFailed, fmt::format("--url must begin with {}://", hooks.scheme)},
              Ending::kWrongCall);
  }
  return {Outcome::kPassed,
          fmt::format("{}://, built for ABI {}.{}", hooks.scheme, SK_ABI_MAJOR, hooks.abi_minor)};
}

Verdict check_store_exports(const PluginUnderTest& subject) {
  const StorePlugin loaded(posix_file_system(), subject.file);
  return check_exports_of(subject.file, kStoreEntry, "shardkeep_add_store()");
}

}  // namespace

Verdict clear_store(const PluginUnderTest& subject) {
  Trial trial(subject);
  share_out(trial.bucket.list(trial.url.key + '/', true), kParallelRequests,
            [&](const Connection::Entry& one) { trial.bucket.remove(one.key); });
  return {Outcome::kPassed};
}

std::vector<Check> checks_of_a_store() {
  return {{"loading", check_store_loading, true},     {"exports", check_store_exports},
          {"objects", on_trial<check_objects>, true}, {"versions", on_trial<check_versions>},
          {"conditions", on_trial<check_conditions>}, {"keys", on_trial<check_keys>},
          {"listing", on_trial<check_listing>},       {"parts", on_trial<check_parts>},
          {"copies", on_trial<check_copies>}};
}

}  // namespace shardkeep::conformance
