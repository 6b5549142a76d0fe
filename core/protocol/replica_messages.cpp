#include "protocol/replica_messages.h"

namespace shardkeep {

void to_json(Json& json, const TrackedOptimizers& message) { json = {{"names", message.names}}; }

void from_json(const Json& json, TrackedOptimizers& message) {
  json.at("names").get_to(message.names);
}

void to_json(Json& json, const Replicas& message) {
  json = {{"optimizer", message.optimizer}, {"number", message.number}, {"runs", message.runs}};
}

void from_json(const Json& json, Replicas& message) {
  message = {json.at("optimizer"), json.at("number"), json.at("runs")};
}

void to_json(Json& json, const ReplicaVerdict& message) {
  json = {{"optimizer", message.optimizer},
          {"number", message.number},
          {"difference", message.difference},
          {"lacking", message.lacking}};
}

void from_json(const Json& json, ReplicaVerdict& message) {
  message = {json.at("optimizer"), json.at("number"), json.at("difference"), json.at("lacking")};
}

}  // namespace shardkeep
