#include "store/claim_record.h"

#include <unistd.h>

#include <chrono>

#include "system/host.h"
#include "system/process.h"

namespace shardkeep {

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string encode_claim(const Path& directory, bool is_in_bucket, std::int64_t beat, Json status) {
  const Json record = {{"host", host_name()},
                       {"boot", is_in_bucket ? "" : boot_id()},
                       {"process", ::getpid()},
                       {"beat", beat},
                       {"identity", process_identity()},
                       {"directory", directory.string()},
                       {"time", unix_seconds()},
                       {"status", std::move(status)}};
  return record.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::optional<ClaimRecord> decode_claim(const std::string& text) {
  try {
    const Json json = parse_json(text, SK_ERROR_DAMAGED);
    const std::string boot = json.at("boot");
    double silence = unix_seconds() - json.at("time").get<double>();
    if (boot.empty()) silence = std::max(0.0, silence - kBucketBeatSeconds);
    const Claimant claimant{json.at("host"), json.at("process"), false, silence, json.at("status")};
    return ClaimRecord{claimant, boot.empty(), boot == boot_id(), json.value("identity", ""),
                       json.value("directory", "")};
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void refuse_claim(const Path& directory, const std::optional<ClaimRecord>& holder) {
  const std::string who =
      holder ? fmt::format(" (process {} on {})", holder->claimant.process, holder->claimant.host)
             : "";
  throw Error(SK_ERROR_CALL,
              "another live job{} is using {}. Stop that job, or give this one another directory",
              who, directory.string());
}

}  // namespace shardkeep
