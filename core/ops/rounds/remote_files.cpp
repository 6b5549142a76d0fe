#include "ops/rounds/remote_files.h"

#include <algorithm>
#include <cstring>

#include "system/memory.h"

namespace shardkeep {
namespace {

constexpr std::chrono::milliseconds kReplyCheckInterval{50};

class RemoteFiles final : public Files {
 public:
  RemoteFiles(std::shared_ptr<Agent> agent, RequestPointer request, int holder, bool interruptible)
      : agent_(std::move(agent)),
        request_(std::move(request)),
        holder_(holder),
        interruptible_(interruptible) {}

  std::optional<FileStatus> status(const Path& path) override {
    return ask({FileOperation::kStatus, path}).status;
  }
  std::vector<std::string> list(const Path& directory) override {
    return ask({FileOperation::kList, directory}).entries;
  }
  std::unique_ptr<InputFile> open(const Path& path) override {
    return std::make_unique<Input>(*this, path, ask({FileOperation::kOpen, path}).size);
  }
  std::unique_ptr<OutputFile> create(const Path& path) override {
    ask({FileOperation::kCreate, path});
    return std::make_unique<Output>(*this, path, FileOperation::kWrite);
  }
  std::unique_ptr<OutputFile> create_jointly(const Path& path) override {
    return std::make_unique<Output>(*this, path, FileOperation::kWriteJointly);
  }
  void create_directory(const Path& path) override { ask({FileOperation::kCreateDirectory, path}); }
  void sync_file(const Path& path) override { ask({FileOperation::kSyncFile, path}); }
  void remove(const Path& path) override { ask({FileOperation::kRemove, path}); }

 private:
  class Input final : public InputFile {
   public:
    Input(RemoteFiles& files, Path path, std::uint64_t size)
        : files_(files), path_(std::move(path)), size_(size) {}

    std::uint64_t size() const override { return size_; }
    void read(std::uint64_t offset, void* data, std::size_t bytes) override {
      scan(offset, bytes, [&](auto run) { data = ::mempcpy(data, run.data(), run.size()); });
    }
    void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
      for (std::uint64_t done = 0; done < bytes; done += kBlockBytes) {
        const std::uint64_t count = std::min<std::uint64_t>(kBlockBytes, bytes - done);
        const Message reply = files_.call({FileOperation::kRead, path_, offset + done, count});
        if (reply.payload->size() != count) {
          throw Error(SK_ERROR_IO,
                      "{} ended early while it was read; copy it again if it is cut short",
                      path_.string());
        }
        visit(std::as_bytes(std::span(*reply.payload)));
      }
    }
    bool link(const Path& name) override {
      return files_.ask({.operation = FileOperation::kLink, .path = path_, .link = name}).is_linked;
    }

   private:
    RemoteFiles& files_;
    const Path path_;
    const std::uint64_t size_;
  };

  class Output final : public OutputFile {
   public:
    Output(RemoteFiles& files, Path path, FileOperation write)
        : files_(files), path_(std::move(path)), write_(write) {}

    void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
      const std::string_view all(static_cast<const char*>(data), bytes);
      for (std::size_t done = 0; done < bytes; done += kBlockBytes) {
        files_.call({write_, path_, offset + done}, std::string(all.substr(done, kBlockBytes)));
      }
    }
    void finish() override {
      const bool is_own = write_ == FileOperation::kWrite;
      files_.ask({is_own ? FileOperation::kFinish : FileOperation::kSyncFile, path_});
    }

   private:
    RemoteFiles& files_;
    const Path path_;
    const FileOperation write_;
  };

  FileReply ask(FileCall asked) { return call(std::move(asked)).as<FileReply>(); }

  Message call(FileCall asked, std::string bytes = "") {
    asked.from = agent_->trainer().rank();
    asked.to = holder_;
    agent_->post({std::move(asked), request_->id, make_payload(std::move(bytes))});
    Message reply = wait_for_reply();
    const std::optional<Failure>& failure = reply.as<FileReply>().failure;
    if (failure) throw failure->error().within(fmt::format("through rank {}", holder_));
    return reply;
  }

  Message wait_for_reply() {
    Message reply;
    const auto has_come = [&](const Board&) {
      if (request_->failure) throw Error(*request_->failure);
      if (request_->file_replies.empty()) return false;
      reply = std::move(request_->file_replies.front());
      request_->file_replies.pop_front();
      return true;
    };
    do {
      if (interruptible_) agent_->trainer().check_interrupt();
    } while (!agent_->wait_for(kReplyCheckInterval, has_come));
    return reply;
  }

  const std::shared_ptr<Agent> agent_;
  const RequestPointer request_;
  const int holder_;
  const bool interruptible_;
};

}  // namespace

std::unique_ptr<Files> make_remote_files(std::shared_ptr<Agent> agent, RequestPointer request,
                                         int holder, bool interruptible) {
  return std::make_unique<RemoteFiles>(std::move(agent), std::move(request), holder, interruptible);
}

}  // namespace shardkeep
