#include "ops/rounds/file_server.h"

#include <algorithm>

#include "base/thread.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

bool is_served_from(const Path& directory, const Path& path) {
  return !directory.empty() && path == path.lexically_normal() && is_within(path, directory);
}

bool is_served_from(const std::vector<Path>& directories, const Path& path) {
  return std::ranges::any_of(directories,
                             [&](const Path& one) { return is_served_from(one, path); });
}

void check_allowed(bool is_allowed, const Path& path) {
  if (!is_allowed) throw Error(SK_ERROR_IO, "{} is no part of the checkpoint", path.string());
}

}  // namespace

FileServer::FileServer(Files& files, std::shared_ptr<Agent> agent, RequestPointer request,
                       std::vector<Path> writable, Path readable)
    : files_(files),
      agent_(std::move(agent)),
      request_(std::move(request)),
      writable_(std::move(writable)),
      readable_(std::move(readable)),
      thread_(start_thread("shardkeep-files", [this] { run(); })) {}

FileServer::~FileServer() {
  agent_->change([&](Board&) { is_over_ = true; });
  thread_.join();
}

void FileServer::run() {
  std::deque<Message>& calls = request_->file_calls;
  while (true) {
    std::optional<Message> call;
    const auto has_news = [&](const Board&) {
      if (is_over_ || calls.empty()) return is_over_;
      call = std::move(calls.front());
      calls.pop_front();
      return true;
    };
    while (!agent_->wait_for(std::chrono::seconds(1), has_news)) continue;
    if (!call) return;
    agent_->post(answer(call->as<FileCall>(), *call->payload));
  }
}

Message FileServer::answer(const FileCall& call, const std::string& written) {
  FileReply reply;
  std::string read;
  try {
    reply = carry_out(call, written, read);
  } catch (...) {
    reply.failure = Failure::of(current_error());
  }
  reply.to = call.from;
  return {std::move(reply), request_->id, make_payload(std::move(read))};
}

FileReply FileServer::carry_out(const FileCall& call, const std::string& written,
                                std::string& read) {
  const Path path = call.path;
  check_allowed(is_served_from(readable_, path) || is_served_from(writable_, path), path);
  switch (call.operation) {
    case FileOperation::kStatus:
      return {.status = files_.status(path)};
    case FileOperation::kList:
      return {.entries = files_.list(path)};
    case FileOperation::kOpen:
      return {.size = files_.open(path)->size()};
    case FileOperation::kRead:
      // Opened for each block, since many ranks' open files would use up this one's descriptors.
      read.resize(std::min<std::uint64_t>(call.bytes, kBlockBytes));
      files_.open(path)->read(call.offset, read.data(), read.size());
      return {};
    case FileOperation::kLink:
      check_allowed(is_served_from(writable_, call.link), call.link);
      return {.is_linked = files_.status(path) && files_.open(path)->link(call.link)};
    default:
      check_allowed(is_served_from(writable_, path), path);
      change(call, written);
      return {};
  }
}

void FileServer::change(const FileCall& call, const std::string& written) {
  const Path path = call.path;
  switch (call.operation) {
    case FileOperation::kCreate:
      outputs_.emplace(path, files_.create(path));
      return;
    case FileOperation::kWriteJointly:
      // It stays open, or a network file system would flush after each write.
      if (!outputs_.contains(path)) outputs_.emplace(path, files_.create_jointly(path));
      [[fallthrough]];
    case FileOperation::kWrite:
      return outputs_.at(path)->write(call.offset, written.data(), written.size());
    case FileOperation::kFinish:
      outputs_.at(path)->finish();
      outputs_.erase(path);
      return;
    case FileOperation::kCreateDirectory:
      return files_.create_directory(path);
    case FileOperation::kRemove:
      return files_.remove(path);
    case FileOperation::kSyncFile:
      return files_.sync_file(path);
    default:
      throw Error(SK_ERROR_INTERNAL, "there is no file operation {}",
                  static_cast<int>(call.operation));
  }
}

}  // namespace shardkeep
