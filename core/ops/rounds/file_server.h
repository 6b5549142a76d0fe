// The other end of remote_files.h: a thread that serves one request's operations.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "agent/agent.h"
#include "io/file_system.h"

namespace shardkeep {

// It never calls the trainer.
class FileServer {
 public:
  // Other ranks may read in both directories, and write in the first. Either may be empty.
  FileServer(FileSystem& files, std::shared_ptr<Agent> agent, RequestPointer request, Path writable,
             Path readable);
  ~FileServer();
  FileServer(const FileServer&) = delete;
  FileServer& operator=(const FileServer&) = delete;

 private:
  void run();
  Message answer(const Message& call);
  Json carry_out(const Message& call, std::string& bytes);
  void change(const std::string& operation, const Path& path, const Message& call);

  FileSystem& files_;
  const std::shared_ptr<Agent> agent_;
  const RequestPointer request_;
  const Path writable_;
  const Path readable_;
  std::map<Path, std::unique_ptr<OutputFile>> outputs_;
  bool is_over_ = false;  // guarded by the agent's mutex
  std::thread thread_;
};

}  // namespace shardkeep
