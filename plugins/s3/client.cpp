#include "client.h"

#include <aws/common/uri.h>
#include <aws/http/connection.h>
#include <aws/http/request_response.h>
#include <aws/io/channel.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/tls_channel_handler.h>
#include <pthread.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/property_tree/xml_parser.hpp>
#include <condition_variable>
#include <set>
#include <sstream>
#include <thread>

// The library exports it, but installs no header for it.
extern "C" void aws_thread_initialize_thread_management();

namespace s3 {
namespace {

constexpr std::uint16_t kMostThreads = 4;
constexpr std::uint32_t kConnections = 32;
constexpr std::uint64_t kLargestRead = 64 << 20;     // which then takes one request
constexpr std::size_t kSocketCallBytes = 256 << 10;  // by default 16 KiB, which costs more calls
constexpr int kOwnAttempts = 4;
constexpr int kTimeoutsPerRequest = 5;
// Even a job that is failing clears up in a bucket that answers.
constexpr std::chrono::milliseconds kLeastPatience{2000};
constexpr std::chrono::milliseconds kLookInterval{100};

// Its waiter may destroy it as soon as it returns.
class Signal {
 public:
  void release() {
    const std::lock_guard lock(mutex_);
    is_set_ = true;
    changed_.notify_all();
  }
  void acquire() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_set_; });
  }
  bool try_acquire_for(std::chrono::duration<double> patience) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, patience, [&] { return is_set_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;
};

struct Exchange {
  Response response;
  int failure = 0;
  Signal finished;
  Signal released;
};

void keep_headers(Response& response, const aws_http_headers* headers) {
  for (std::size_t i = 0; headers != nullptr && i < aws_http_headers_count(headers); ++i) {
    aws_http_header header{};
    aws_http_headers_get_index(headers, i, &header);
    response.headers[boost::to_lower_copy(text_of(header.name))] = text_of(header.value);
  }
}

int on_headers(aws_s3_meta_request*, const aws_http_headers* headers, int, void* exchange) {
  keep_headers(static_cast<Exchange*>(exchange)->response, headers);
  return AWS_OP_SUCCESS;
}

int on_body(aws_s3_meta_request*, const aws_byte_cursor* body, std::uint64_t, void* exchange) {
  static_cast<Exchange*>(exchange)->response.body += text_of(*body);
  return AWS_OP_SUCCESS;
}

void on_finish(aws_s3_meta_request*, const aws_s3_meta_request_result* result, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  exchange.failure = result->error_code;
  exchange.response.status = result->response_status;
  keep_headers(exchange.response, result->error_response_headers);
  if (result->error_response_body != nullptr) {
    exchange.response.body = text_of(aws_byte_cursor_from_buf(result->error_response_body));
  }
  exchange.finished.release();
}

// The rest of an error's body may quote the key, the token or the signature.
std::string error_in(const Response& response) {
  std::istringstream text(response.body);
  boost::property_tree::ptree tree;
  try {
    boost::property_tree::read_xml(text, tree);
  } catch (const boost::property_tree::ptree_error&) {
    tree.clear();  // a HEAD's answer, or a proxy's page
  }
  return tree.get("Error.Code", "HTTP " + std::to_string(response.status));
}

bool blames_credentials(const Response& response) {
  const std::set<std::string> errors{"ExpiredToken", "TokenRefreshRequired", "InvalidToken",
                                     "InvalidAccessKeyId", "SignatureDoesNotMatch",
                                     // The answer to a HEAD has no code.
                                     "HTTP 400", "HTTP 403"};
  return errors.contains(response.error);
}

// The library takes these for final.
bool may_pass(const Response& response) {
  const std::set statuses{200, 408, 409, 429, 502, 504};
  return statuses.contains(response.status);
}

void start_runtime() {
  static std::once_flag started;
  // It is never cleaned up, which is what crashes AWS's C++ SDK at exit.
  std::call_once(started, [] {
    g_aws_channel_max_fragment_size = kSocketCallBytes;
    aws_s3_library_init(allocator());
    // Each of its threads joins the one that ended before it, which in a child would be the
    // parent's.
    ::pthread_atfork(nullptr, nullptr, aws_thread_initialize_thread_management);
  });
}

}  // namespace

std::string Response::header(const std::string& lower_name) const {
  return headers.contains(lower_name) ? headers.at(lower_name) : "";
}

const Response& Response::check() const {
  if (error.empty()) return *this;
  const char* advice = error == "NoSuchBucket"     ? "; create the bucket, or correct its name"
                       : error == "AccessDenied"   ? "; give these credentials that permission"
                       : blames_credentials(*this) ? "; check the credentials and their permissions"
                                                   : "";
  throw Failure("the server answered " + operation + " with " + error + advice);
}

std::string encode(const std::string& text, bool is_path) {
  aws_byte_buf buffer{};
  aws_byte_buf_init(&buffer, allocator(), 0);
  const aws_byte_cursor given = cursor_of(text);
  (is_path ? aws_byte_buf_append_encoding_uri_path : aws_byte_buf_append_encoding_uri_param)(
      &buffer, &given);
  std::string encoded = text_of(aws_byte_cursor_from_buf(&buffer));
  aws_byte_buf_clean_up(&buffer);
  return encoded;
}

Client::Threads::~Threads() {
  if (are_started) ended.get_future().wait();
}

Client::Client(std::string bucket, double timeout_seconds, std::function<bool()> is_hurried)
    : bucket_((start_runtime(), std::move(bucket))),
      timeout_seconds_(timeout_seconds),
      is_hurried_(std::move(is_hurried)),
      settings_(Settings::read()),
      region_(settings_.region) {
  const aws_shutdown_callback_options on_end{
      [](void* ended) { static_cast<std::promise<void>*>(ended)->set_value(); }, &threads_.ended};
  const auto count = std::clamp<unsigned>(std::thread::hardware_concurrency(), 1, kMostThreads);
  const auto loops = own(aws_event_loop_group_new_default(allocator(), count, &on_end),
                         aws_event_loop_group_release);
  threads_.are_started = true;
  const aws_host_resolver_default_options of_names{.max_entries = 8, .el_group = loops.get()};
  const auto names =
      own(aws_host_resolver_new_default(allocator(), &of_names), aws_host_resolver_release);
  const aws_client_bootstrap_options of_network{loops.get(), names.get()};
  network_ = own(aws_client_bootstrap_new(allocator(), &of_network), aws_client_bootstrap_release);

  aws_tls_ctx_options of_tls{};
  aws_tls_ctx_options_init_default_client(&of_tls, allocator());
  const std::shared_ptr<aws_tls_ctx_options> tidy(&of_tls, aws_tls_ctx_options_clean_up);
  if (!settings_.ca_bundle.empty() && aws_tls_ctx_options_override_default_trust_store_from_path(
                                          &of_tls, nullptr, settings_.ca_bundle.c_str()) != 0) {
    throw Failure("the CA bundle " + settings_.ca_bundle + " cannot be read; check AWS_CA_BUNDLE");
  }
  tls_ = own(aws_tls_client_ctx_new(allocator(), &of_tls), aws_tls_ctx_release);
  credentials_ = std::make_unique<Credentials>(network_.get(), tls_.get());

  aws_tls_connection_options secure{};
  aws_tls_connection_options_init_from_ctx(&secure, tls_.get());
  const std::shared_ptr<aws_tls_connection_options> also(&secure,
                                                         aws_tls_connection_options_clean_up);
  // A stalled connection is replaced well within the time that a save waits for progress.
  const auto stall_seconds = static_cast<std::uint32_t>(std::clamp(timeout_seconds / 4, 2.0, 30.0));
  const aws_http_connection_monitoring_options stalls{1, stall_seconds};
  // Each request has a signing configuration of its own, but the client insists on one.
  const auto nobody = own(aws_credentials_provider_new_anonymous(allocator(), nullptr),
                          aws_credentials_provider_release);
  aws_signing_config_aws signing{};
  aws_s3_init_default_signing_config(&signing, cursor_of(settings_.region), nobody.get());
  const bool is_plain = settings_.endpoint.starts_with("http://");
  aws_s3_client_config config{};
  config.max_active_connections_override = kConnections;
  config.region = cursor_of(settings_.region);
  config.client_bootstrap = network_.get();
  config.tls_mode = is_plain ? AWS_MR_TLS_DISABLED : AWS_MR_TLS_ENABLED;
  config.tls_connection_options = is_plain ? nullptr : &secure;
  config.signing_config = &signing;
  config.part_size = kLargestRead;
  config.throughput_target_gbps = 25;
  config.retry_config.max_retries = settings_.attempts - 1;
  config.retry_config.backoff_scale_factor_ms = 100;
  config.retry_config.retry_mode =
      settings_.attempts > 1 ? AWS_S3_RETRY_MODE_EXPONENTIAL_BACKOFF : AWS_S3_RETRY_MODE_NONE;
  config.monitoring_options = &stalls;
  config.num_file_io_threads = 1;
  client_ = own(aws_s3_client_new(allocator(), &config), aws_s3_client_release);
}

Response Client::send(const Request& request) {
  for (int attempt = 1;; ++attempt) {
    std::unique_lock lock(mutex_);
    const std::string region = region_;
    lock.unlock();
    Response response = send_once(request, region);
    if (response.error.empty() || attempt == kOwnAttempts) return response;
    if (const std::string home = response.header("x-amz-bucket-region");
        !home.empty() && home != region && home == encode(home, false)) {
      lock.lock();
      region_ = home;
    } else if (blames_credentials(response) && attempt <= 2) {
      credentials_->forget();
    } else if (may_pass(response)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(250) * attempt * attempt);
    } else {
      return response;
    }
  }
}

// Of the bucket. A name with a dot would not match the server's certificate.
std::string Client::address_of(const std::string& region) const {
  const char* domain = region.starts_with("cn-") ? ".amazonaws.com.cn" : ".amazonaws.com";
  std::string address = is_of_aws() ? "https://s3." + region + domain : settings_.endpoint;
  if (address.ends_with('/')) address.pop_back();
  if (!address.starts_with("http://") && !address.starts_with("https://")) {
    throw Failure("the endpoint must begin with https:// or http://; check AWS_ENDPOINT_URL");
  }
  const bool fits_a_host =
      bucket_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  const std::string& style = settings_.addressing_style;
  if (fits_a_host && (style == "virtual" || (is_of_aws() && style != "path"))) {
    return address.insert(address.find("//") + 2, bucket_ + '.');
  }
  return address + '/' + encode(bucket_, false);
}

Response Client::send_once(const Request& request, const std::string& region) {
  const std::string address = address_of(region);
  const aws_byte_cursor spelled = cursor_of(address);
  aws_uri endpoint{};
  if (aws_uri_init_parse(&endpoint, allocator(), &spelled) != 0 || endpoint.userinfo.len > 0) {
    throw Failure("the endpoint is no plain URL; check AWS_ENDPOINT_URL");
  }
  const std::shared_ptr<aws_uri> tidy(&endpoint, aws_uri_clean_up);
  std::string path = text_of(endpoint.path);
  if (!request.key.empty() || path.empty()) path += '/' + encode(request.key, true);
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    path += std::exchange(separator, '&') + name + '=' + encode(value, false);
  }

  const auto message = own(aws_http_message_new_request(allocator()), aws_http_message_release);
  aws_http_message_set_request_method(message.get(), cursor_of(request.method));
  aws_http_message_set_request_path(message.get(), cursor_of(path));
  Fields headers = request.headers;
  headers["Host"] = text_of(endpoint.authority);
  if (request.method[0] == 'P') headers["Content-Length"] = std::to_string(request.body.size());
  for (const auto& [name, value] : headers) {
    aws_http_message_add_header(message.get(), {cursor_of(name), cursor_of(value)});
  }

  const std::chrono::duration<double> timeout(std::min(timeout_seconds_, 1e6));
  const auto credentials = credentials_->get(timeout);
  aws_signing_config_aws signing{};
  signing.region = cursor_of(region);
  signing.credentials = credentials.get();

  Exchange exchange{{request.operation}};
  aws_byte_buf into = aws_byte_buf_from_empty_array(request.into.data(), request.into.size());
  aws_s3_meta_request_options options{};
  options.signing_config = &signing;
  options.message = message.get();
  options.endpoint = &endpoint;
  options.user_data = &exchange;
  options.headers_callback = on_headers;
  options.finish_callback = on_finish;
  options.shutdown_callback = [](void* own) { static_cast<Exchange*>(own)->released.release(); };
  if (request.into.empty()) {
    options.operation_name = cursor_of(request.operation);
    options.request_body = cursor_of(request.body);
    options.body_callback = on_body;
  } else {
    options.type = AWS_S3_META_REQUEST_TYPE_GET_OBJECT;
    options.recv_buffer = &into;
  }
  auto running =
      own(aws_s3_client_make_meta_request(client_.get(), &options), aws_s3_meta_request_release);
  const auto deadline = std::chrono::steady_clock::now() + timeout * kTimeoutsPerRequest;
  bool is_late = false;
  for (auto pause = kLeastPatience; !is_late && !exchange.finished.try_acquire_for(pause);
       pause = kLookInterval) {
    is_late = is_hurried_() || std::chrono::steady_clock::now() > deadline;
  }
  if (is_late) aws_s3_meta_request_cancel(running.get());
  // Only then has the library let go of the caller's memory.
  running.reset();
  exchange.released.acquire();

  Response& response = exchange.response;
  if (exchange.failure == 0 && into.len == request.into.size()) return std::move(response);
  if (exchange.failure != 0 && response.status != 0 &&
      (response.status >= 300 || exchange.failure == AWS_ERROR_S3_NON_RECOVERABLE_ASYNC_ERROR)) {
    response.error = error_in(response);
    return std::move(response);
  }
  const char* cause = is_late                 ? "it took too long"
                      : exchange.failure == 0 ? "the answer was cut short"
                                              : aws_error_str(exchange.failure);
  throw Failure(response.operation + " to " + headers["Host"] + " failed: " + cause);
}

}  // namespace s3
