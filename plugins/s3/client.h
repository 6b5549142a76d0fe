// Blocking requests to one bucket. aws-c-s3 signs them, pools their connections and retries them.
#pragma once

#include <aws/s3/s3_client.h>

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "credentials.h"
#include "crt.h"
#include "settings.h"

namespace s3 {

using Fields = std::map<std::string, std::string>;

struct Request {
  const char* operation;  // as S3's reference names it
  const char* method;
  std::string key;
  Fields query;
  Fields headers;
  std::string_view body;
  std::span<std::uint8_t> into;  // for the body of a GetObject
};

struct Response {
  std::string header(const std::string& lower_name) const;
  // Throws unless it has succeeded.
  const Response& check() const;

  std::string operation;
  int status = 0;
  std::string error;  // S3's code
  Fields headers;
  std::string body;
};

// For a URL, in which slashes stay if it `is_path`.
std::string encode(const std::string& text, bool is_path);

// Thread-safe. Its threads do not survive a fork, so a child makes a client of its own.
class Client {
 public:
  Client(std::string bucket, double timeout_seconds, std::function<bool()> is_hurried);

  // Throws if no answer came.
  Response send(const Request& request);

  const std::string& bucket() const { return bucket_; }
  bool is_of_aws() const { return settings_.endpoint.empty(); }

 private:
  // The first member, so that its end waits for the threads that the others' ends have stopped.
  struct Threads {
    ~Threads();
    bool are_started = false;
    std::promise<void> ended;
  };

  Response send_once(const Request& request, const std::string& region);
  std::string address_of(const std::string& region) const;

  Threads threads_;
  const std::string bucket_;
  const double timeout_seconds_;
  const std::function<bool()> is_hurried_;
  const Settings settings_;
  std::shared_ptr<aws_client_bootstrap> network_;
  std::shared_ptr<aws_tls_ctx> tls_;
  std::unique_ptr<Credentials> credentials_;
  std::shared_ptr<aws_s3_client> client_;
  std::mutex mutex_;
  std::string region_;  // as the server has corrected it
};

}  // namespace s3
