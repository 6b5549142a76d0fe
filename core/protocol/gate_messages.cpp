#include "protocol/gate_messages.h"

namespace shardkeep {
namespace {

// Arrays, since a host has many.
Json encode_counter(const Counter& counter) {
  const Members& members = counter.members;
  return Json::array({counter.group, counter.count, members.size, members.first, members.stride,
                      counter.by_trainer, counter.receiver, counter.is_waiting});
}

Counter decode_counter(const Json& json) {
  return {json.at(0), json.at(1), {json.at(2), json.at(3), json.at(4)},
          json.at(5), json.at(6), json.at(7)};
}

}  // namespace

void to_json(Json& json, const HostReached& message) {
  json = {{"group", message.group},
          {"count", message.count},
          {"here", message.members_here},
          {"of", message.members}};
}

void from_json(const Json& json, HostReached& message) {
  message = {json.at("group"), json.at("count"), json.at("here"), json.at("of")};
}

void to_json(Json& json, const Survey&) { json = Json::object(); }

void to_json(Json& json, const HostCounters& message) {
  Json& ranks = json["ranks"] = Json::array();
  for (const RankCounters& rank : message.ranks) {
    Json counters = Json::array();
    for (const Counter& counter : rank.counters) counters.push_back(encode_counter(counter));
    ranks.push_back(Json::array({rank.rank, rank.is_away, std::move(counters)}));
  }
}

void from_json(const Json& json, HostCounters& message) {
  for (const Json& given : json.at("ranks")) {
    RankCounters& rank = message.ranks.emplace_back(RankCounters{given.at(0), given.at(1)});
    for (const Json& counter : given.at(2)) rank.counters.push_back(decode_counter(counter));
  }
}

void to_json(Json& json, const Permits& message) {
  Json& permits = json["permits"] = Json::array();
  for (const auto& [rank, group, count] : message.permits) {
    permits.push_back(Json::array({rank, group, count}));
  }
}

void from_json(const Json& json, Permits& message) {
  for (const Json& permit : json.at("permits")) {
    message.permits.push_back({permit.at(0), permit.at(1), permit.at(2)});
  }
}

void to_json(Json& json, const MissingRanks& message) {
  json = {{"counter", encode_counter(message.counter)}, {"ranks", message.ranks}};
}

void from_json(const Json& json, MissingRanks& message) {
  message = {decode_counter(json.at("counter")), json.at("ranks")};
}

}  // namespace shardkeep
