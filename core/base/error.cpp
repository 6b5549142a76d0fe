#include "base/error.h"

#include <memory>
#include <new>

namespace shardkeep {
namespace {

// Short enough to need no allocation.
sk_error out_of_memory{SK_ERROR_INTERNAL, "out of memory"};

}  // namespace

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {out_of_memory.code, "{}", out_of_memory.message};
  } catch (const std::exception& error) {
    return {SK_ERROR_INTERNAL, "{}", error.what()};
  } catch (...) {
    return {SK_ERROR_INTERNAL, "an exception of an unknown type"};
  }
}

sk_error* create_error(std::uint32_t code, const char* message) noexcept {
  try {
    return new sk_error{code, message != nullptr ? message : "no reason given"};
  } catch (const std::bad_alloc&) {
    return &out_of_memory;
  }
}

void destroy_error(sk_error* error) noexcept {
  if (error != &out_of_memory) delete error;
}

void throw_if_failed(sk_error* error) {
  if (error == nullptr) return;
  const std::unique_ptr<sk_error, decltype(&destroy_error)> owned(error, destroy_error);
  throw Error(error->code, "{}", error->message);
}

}  // namespace shardkeep
