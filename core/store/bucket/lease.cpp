#include "store/bucket/lease.h"

#include <algorithm>
#include <cmath>

#include "base/temporary_names.h"
#include "base/text.h"
#include "store/claim_record.h"

namespace shardkeep {
namespace {

// It is never renewed. A dead reader's only keeps one checkpoint for that much longer.
constexpr double kLeaseSeconds = 3600;
constexpr std::string_view kLeaseSuffix = ".read";

// The name has it, so that a listing tells. Nothing for any other file.
std::optional<double> end_of_lease(const std::string& name) {
  const std::size_t at = kScratchPrefix.size() + kIdDigits + 1;
  const bool is_lease = name.starts_with(kScratchPrefix) && name.ends_with(kLeaseSuffix);
  if (!is_lease || name.size() <= at + kLeaseSuffix.size()) return std::nullopt;
  return parse_number(name.substr(at, name.size() - at - kLeaseSuffix.size()));
}

}  // namespace

Lease::Lease(Bucket& bucket, const Path& checkpoint)
    : bucket_(bucket),
      path_(checkpoint / fmt::format("{}{}-{:.0f}{}", kScratchPrefix, random_token(kIdDigits),
                                     unix_seconds() + kLeaseSeconds, kLeaseSuffix)) {
  write_whole_file(bucket_, path_, "");
}

Lease::~Lease() {
  FirstFailure it_expires;
  it_expires.attempt([&] { bucket_.remove_file(path_); });
}

bool Lease::is_held(const Bucket::Tree& checkpoint) {
  return std::ranges::any_of(checkpoint, [](const auto& file) {
    return end_of_lease(file.first).value_or(0) > unix_seconds();
  });
}

void Lease::remove_expired(Bucket& bucket, const Path& checkpoint, const Bucket::Tree& tree) {
  for (const auto& [name, status] : tree) {
    if (end_of_lease(name).value_or(HUGE_VAL) < unix_seconds())
      bucket.remove_file(checkpoint / name);
  }
}

}  // namespace shardkeep
