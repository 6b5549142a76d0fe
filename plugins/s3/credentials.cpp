#include "credentials.h"

#include <future>
#include <vector>

#include "crt.h"

namespace s3 {
namespace {

using Answer = std::promise<std::shared_ptr<const aws_credentials>>;

// It owns the answer, since whoever asked may have given up.
void on_credentials(aws_credentials* credentials, int /*error*/, void* context) {
  const std::unique_ptr<Answer> answer(static_cast<Answer*>(context));
  if (credentials == nullptr) return answer->set_value(nullptr);
  aws_credentials_acquire(credentials);
  answer->set_value({credentials, aws_credentials_release});
}

}  // namespace

std::shared_ptr<const aws_credentials> Credentials::get(std::chrono::duration<double> patience) {
  const auto source = chain();
  auto* answer = new Answer;
  auto future = answer->get_future();
  if (aws_credentials_provider_get_credentials(source.get(), on_credentials, answer) != 0) {
    on_credentials(nullptr, 0, answer);
  }
  const bool has_come = future.wait_for(patience) == std::future_status::ready;
  if (auto credentials = has_come ? future.get() : nullptr) return credentials;
  forget();
  throw Failure(
      "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a "
      "profile, or give the machine a role");
}

void Credentials::forget() {
  const std::lock_guard lock(mutex_);
  chain_.reset();
}

// The library's default chain leaves out single sign-on, which AWS's tools try before the files.
std::shared_ptr<aws_credentials_provider> Credentials::chain() {
  const std::lock_guard lock(mutex_);
  if (chain_) return chain_;
  const auto owned = [](auto* made) { return own(made, aws_credentials_provider_release); };
  const aws_credentials_provider_chain_default_options usual{.bootstrap = network_,
                                                             .tls_ctx = tls_};
  auto rest = owned(aws_credentials_provider_new_chain_default(allocator(), &usual));
  const aws_credentials_provider_sso_options of_sign_on{.bootstrap = network_, .tls_ctx = tls_};
  aws_credentials_provider* made = aws_credentials_provider_new_sso(allocator(), &of_sign_on);
  if (made == nullptr) return chain_ = std::move(rest);

  const auto sign_on = owned(made);
  const aws_credentials_provider_environment_options none{};
  const auto variables = owned(aws_credentials_provider_new_environment(allocator(), &none));
  std::vector sources{variables.get(), sign_on.get(), rest.get()};
  const aws_credentials_provider_chain_options in_turn{.providers = sources.data(),
                                                       .provider_count = sources.size()};
  const auto all = owned(aws_credentials_provider_new_chain(allocator(), &in_turn));
  constexpr std::uint64_t kCachedMilliseconds = 900'000;
  const aws_credentials_provider_cached_options cached{
      .source = all.get(), .refresh_time_in_milliseconds = kCachedMilliseconds};
  return chain_ = owned(aws_credentials_provider_new_cached(allocator(), &cached));
}

}  // namespace s3
