#include "system/descriptors.h"

#include <dirent.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kFewDescriptors = 64;

rlimit descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit;
}

std::int64_t count_free_descriptors() {
  const auto limit = static_cast<std::int64_t>(descriptor_limit().rlim_cur);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir("/proc/self/fd"), ::closedir);
  if (!listing) return errno == EMFILE ? 0 : limit;
  std::int64_t free = limit + 1;  // with the listing's own
  while (const dirent* entry = ::readdir(listing.get())) {
    if (entry->d_name[0] != '.' && std::strtoll(entry->d_name, nullptr, 10) < limit) --free;
  }
  return free;
}

std::string descriptor_advice(std::int64_t lacking) {
  const auto limit = static_cast<std::int64_t>(descriptor_limit().rlim_cur);
  return fmt::format(
      "Close files or keepers that are no longer needed, or raise `ulimit -n` from {} to at least "
      "{}",
      limit, limit + lacking);
}

}  // namespace

std::int64_t make_room_for_descriptors(std::int64_t count) {
  const std::int64_t free = count_free_descriptors();
  if (free >= count) return free;
  rlimit limit = descriptor_limit();
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, limit.rlim_cur + count);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  return count_free_descriptors();
}

void require_descriptors(std::int64_t count, std::string_view purpose) {
  const std::int64_t free =
      count > kFewDescriptors ? make_room_for_descriptors(count) : count_free_descriptors();
  if (free >= count) return;
  throw Error(SK_ERROR_IO, "{} needs {} file descriptors, and this process has {} left. {}",
              purpose, count, free, descriptor_advice(count - free));
}

std::string describe_errno(int code) {
  std::string text = std::generic_category().message(code);
  if (code != EMFILE) return text;
  return fmt::format("{}; a save or a load needs {} free file descriptors. {}", text,
                     kWorkingDescriptors, descriptor_advice(kWorkingDescriptors));
}

}  // namespace shardkeep
