#include "ops/rounds/file_server.h"

#include <algorithm>

#include "base/thread.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

bool is_served_from(const Path& directory, const Path& path) {
  return !directory.empty() && path == path.lexically_normal() && is_within(path, directory);
}

void check_allowed(bool is_allowed, const Path& path) {
  if (!is_allowed) throw Error(SK_ERROR_IO, "{} is no part of the checkpoint", path.string());
}

}  // namespace

FileServer::FileServer(FileSystem& files, std::shared_ptr<Agent> agent, RequestPointer request,
                       Path writable, Path readable)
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
  std::deque<Message>& calls = request_->file_messages;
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
    agent_->post(answer(*call));
  }
}

Message FileServer::answer(const Message& call) {
  Message reply{MessageType::kFile, request_->id};
  reply.fields["to"] = Json::array({call.fields.value("from", Json())});
  try {
    std::string bytes;
    Json result = carry_out(call, bytes);
    reply.fields["result"] = std::move(result);
    reply.payload = make_payload(std::move(bytes));
  } catch (...) {
    const Error error = current_error();
    reply.fields["code"] = error.code();
    reply.fields["result"] = error.what();
  }
  return reply;
}

Json FileServer::carry_out(const Message& call, std::string& bytes) {
  const std::string operation = call.fields.at("operation");
  const Path path = call.fields.at("path").get<std::string>();
  const Json& argument = call.fields.at("argument");
  check_allowed(is_served_from(readable_, path) || is_served_from(writable_, path), path);
  if (operation == "status") {
    const std::optional<FileStatus> found = files_.status(path);
    if (!found) return nullptr;
    return {found->is_directory, found->is_link, found->size, found->inode, found->changed_ns};
  }
  if (operation == "list") return files_.list(path);
  if (operation == "open") return files_.open(path)->size();
  if (operation == "read") {
    // Opened for each block, since many ranks' open files would use up this one's descriptors.
    bytes.resize(std::min(argument.at(1).get<std::size_t>(), kBlockBytes));
    files_.open(path)->read(argument.at(0), bytes.data(), bytes.size());
    return nullptr;
  }
  const Path changed = operation == "link" ? Path(argument.get<std::string>()) : path;
  check_allowed(is_served_from(writable_, changed), changed);
  if (operation == "link") return files_.status(path) && files_.open(path)->link(changed);
  change(operation, path, call);
  return nullptr;
}

void FileServer::change(const std::string& operation, const Path& path, const Message& call) {
  if (operation == "create") {
    outputs_.emplace(path, files_.create(path));
  } else if (operation == "write") {
    outputs_.at(path)->write(call.fields.at("argument"), call.payload->data(),
                             call.payload->size());
  } else if (operation == "finish") {
    outputs_.at(path)->finish();
    outputs_.erase(path);
  } else if (operation == "create_directory") {
    files_.create_directory(path);
  } else if (operation == "remove") {
    files_.remove(path);
  } else if (operation == "sync_file") {
    files_.sync_file(path);
  } else if (operation == "sync_directory") {
    files_.sync_directory(path);
  } else {
    throw Error(SK_ERROR_INTERNAL, "there is no file operation '{}'", operation);
  }
}

}  // namespace shardkeep
