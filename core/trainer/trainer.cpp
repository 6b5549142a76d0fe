#include "trainer/trainer.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

#include "base/error.h"
#include "base/given.h"
#include "base/rank_set.h"
#include "state/abi_state.h"
#include "system/progress_bar.h"

namespace shardkeep {
namespace {

std::vector<const char*> c_strings(const Names& names) {
  std::vector<const char*> pointers;
  for (const std::string& name : names) pointers.push_back(name.c_str());
  return pointers;
}

}  // namespace

void log_to_standard_error(std::uint32_t level, const std::string& message) {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static auto* const logger =
      new spdlog::logger("shardkeep", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  if (level == SK_LOG_INFO) return logger->info(message);
  logger->log(level == SK_LOG_WARNING ? spdlog::level::warn : spdlog::level::err, message);
}

Trainer::Trainer(const sk_trainer* table) : table_(read_given(table)) {
  if (table_.rank >= table_.ranks || table_.ranks > kMaxRanks) {
    throw Error(SK_ERROR_CALL, "there is no rank {} of {}", table_.rank, table_.ranks);
  }
  if (table_.describe == nullptr || (table_.ranks > 1 && table_.all_gather == nullptr)) {
    throw Error(SK_ERROR_CALL, "sk_trainer needs describe and, for several ranks, all_gather");
  }
}

std::vector<std::string> Trainer::all_gather(const std::string& mine) const {
  if (ranks() == 1) return {mine};
  std::string all(mine.size() * table_.ranks, '\0');
  throw_if_failed(table_.all_gather(table_.context, mine.data(), mine.size(), all.data()));
  std::vector<std::string> each;
  for (std::size_t at = 0; at < all.size(); at += mine.size()) {
    each.push_back(all.substr(at, mine.size()));
  }
  return each;
}

Token Trainer::keep() const {
  std::uint64_t token = 0;
  if (table_.keep != nullptr) throw_if_failed(table_.keep(table_.context, &token));
  return own(token);
}

Description Trainer::describe(std::uint32_t parts, const Token& kept, const Names& objects,
                              const Names& sharded_objects) const {
  const std::vector<const char*> names = c_strings(objects);
  const std::vector<const char*> sharded = c_strings(sharded_objects);
  const sk_query query{sizeof(sk_query), parts,          kept ? *kept : 0, names.data(),
                       names.size(),     sharded.data(), sharded.size()};
  sk_state state;
  std::uint64_t token = 0;
  throw_if_failed(table_.describe(table_.context, &query, &state, &token));
  Description description{std::move(state.objects), own(token)};

  Names described;
  for (const Object& object : description.objects) described.push_back(object.name);
  if (described != objects) {
    throw Error(SK_ERROR_TRAINER, "the trainer described {} when it was asked for {}",
                list_names(described), list_names(objects));
  }
  return description;
}

void Trainer::confirm(const Description& copied) const {
  if (table_.confirm == nullptr || !copied.memory) return;
  throw_if_failed(table_.confirm(table_.context, *copied.memory));
}

Counts Trainer::count_collectives() const {
  sk_counts sink;
  if (counts_collectives()) throw_if_failed(table_.count_collectives(table_.context, &sink));
  return std::move(sink.counts);
}

std::string Trainer::locate() const {
  std::array<char, 256> place{};
  if (table_.locate != nullptr) {
    throw_if_failed(table_.locate(table_.context, place.data(), place.size() - 1));
  }
  return place.data();
}

bool Trainer::save(bool is_trial) const {
  if (table_.save != nullptr) throw_if_failed(table_.save(table_.context, is_trial ? 1 : 0));
  return table_.save != nullptr;
}

Driver::Stream Trainer::current_stream(const Device& device) const {
  Driver::Stream stream = nullptr;
  if (table_.current_stream == nullptr) return stream;
  throw_if_failed(table_.current_stream(table_.context, device.number(), &stream));
  return stream;
}

void Trainer::check_interrupt() const {
  if (table_.interrupted != nullptr && table_.interrupted(table_.context) != 0) {
    *was_interrupted = true;
    throw Error(SK_ERROR_INTERRUPTED, "the wait was interrupted");
  }
}

void Trainer::log(std::uint32_t level, const std::string& message) const {
  ProgressBar::make_room();
  if (table_.log != nullptr) return table_.log(table_.context, level, message.c_str());
  log_to_standard_error(level, message);
}

Token Trainer::own(std::uint64_t token) const {
  if (token == 0) return nullptr;
  return {new std::uint64_t(token),
          [release = table_.release, context = table_.context](const std::uint64_t* held) {
            if (release != nullptr) release(context, *held);
            delete held;
          }};
}

}  // namespace shardkeep
