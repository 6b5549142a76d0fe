// Operations on the files of another rank, within one request. Bytes are in the payloads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/files.h"
#include "protocol/request_messages.h"

namespace shardkeep {

enum class FileOperation {
  kStatus,
  kList,
  kOpen,
  kRead,
  kLink,
  kCreate,
  kWrite,
  kWriteJointly,
  kFinish,
  kCreateDirectory,
  kRemove,
  kSyncFile
};

struct FileCall {
  FileOperation operation = FileOperation::kStatus;
  std::string path;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;  // to read
  std::string link;         // the new name
  int from = 0;
  int to = 0;
  SHARDKEEP_FIELDS(operation, path, offset, bytes, link, from, to)
};

struct FileReply {
  std::optional<FileStatus> status;
  Names entries;
  std::uint64_t size = 0;  // of a file that was opened
  bool is_linked = false;
  std::optional<Failure> failure;
  int to = 0;
  SHARDKEEP_FIELDS(status, entries, size, is_linked, failure, to)
};

}  // namespace shardkeep
