#include "reading/spool.h"

#include <sys/mman.h>

#include "io/posix_descriptor.h"

namespace shardkeep {
namespace {

Blocks map_temporary_file(std::size_t bytes) {
  const Path directory = std::filesystem::temp_directory_path();
  const Descriptor file(directory, O_TMPFILE | O_RDWR);
  // A full disk would otherwise show as SIGBUS.
  const int code =
      file.is_open() ? ::posix_fallocate(file.number(), 0, static_cast<off_t>(bytes)) : errno;
  if (code != 0) fail_to("make a file in", directory, code);
  void* const mapped = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  if (mapped == MAP_FAILED) fail_to("map a file in", directory);
  return {static_cast<std::byte*>(mapped), [bytes](std::byte* first) { ::munmap(first, bytes); }};
}

}  // namespace

Spool::Spool(std::span<const WantedBox> reads, const Fetcher::Room& room) {
  std::size_t bytes = 0;
  for (const WantedBox& one : reads) bytes += one.destination.bytes();
  memory_ = bytes <= room.bytes ? room.take(bytes) : map_temporary_file(bytes);
  std::byte* next = memory_.get();
  for (const auto& [tensor, destination] : reads) {
    views_.push_back(View::packed(next, destination.box, destination.element_bytes));
    next += destination.bytes();
  }
}

}  // namespace shardkeep
