#pragma once

#include <aws/auth/credentials.h>

#include <chrono>
#include <memory>
#include <mutex>

namespace s3 {

// AWS's chain of sources, which renews credentials before they expire. Thread-safe.
class Credentials {
 public:
  Credentials(aws_client_bootstrap* network, aws_tls_ctx* tls) : network_(network), tls_(tls) {}

  std::shared_ptr<const aws_credentials> get(std::chrono::duration<double> patience);
  // For those that a server has refused: a file's have no date, and are cached for 15 minutes.
  void forget();

 private:
  std::shared_ptr<aws_credentials_provider> chain();

  aws_client_bootstrap* const network_;
  aws_tls_ctx* const tls_;
  std::mutex mutex_;
  std::shared_ptr<aws_credentials_provider> chain_;
};

}  // namespace s3
