// The other end of remote_files.h: a thread that serves one request's operations.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "agent/agent.h"
#include "io/files.h"

namespace shardkeep {

// It never calls the trainer.
class FileServer {
 public:
  // Other ranks may read in all these directories, and write in the `writable` ones.
  FileServer(Files& files, std::shared_ptr<Agent> agent, RequestPointer request,
             std::vector<Path> writable, Path readable);
  ~FileServer();
  FileServer(const FileServer&) = delete;
  FileServer& operator=(const FileServer&) = delete;

 private:
  void run();
  Message answer(const FileCall& call, const std::string& written);
  FileReply carry_out(const FileCall& call, const std::string& written, std::string& read);
  void change(const FileCall& call, const std::string& written);

  Files& files_;
  const std::shared_ptr<Agent> agent_;
  const RequestPointer request_;
  const std::vector<Path> writable_;
  const Path readable_;
  std::map<Path, std::unique_ptr<OutputFile>> outputs_;
  bool is_over_ = false;  // guarded by the agent's mutex
  std::thread thread_;
};

}  // namespace shardkeep
