// The calls between Python and core that every step makes. A step leaves the caches cold, and
// ctypes then takes about 15 us each way to bring its own code back.
#include <array>
#include <cstdint>

#include "python.h"
#include "shardkeep/trainer.h"

namespace {

constexpr int kTakesArray = 0x80;  // METH_FASTCALL

using Function = void* (*)(const void*, const void*);

// `address` is the function's.
template <bool KeepsLock>
PyObject* call(PyObject* address, PyObject* const* arguments, std::ptrdiff_t count) {
  std::array<const void*, 2> words{};
  for (std::ptrdiff_t i = 0; i < count; ++i) words.at(i) = PyLong_AsVoidPtr(arguments[i]);
  const auto function = reinterpret_cast<Function>(PyLong_AsVoidPtr(address));
  void* const thread = KeepsLock ? nullptr : PyEval_SaveThread();
  void* const result = function(words[0], words[1]);
  if (!KeepsLock) PyEval_RestoreThread(thread);
  return PyLong_FromVoidPtr(result);
}

template <bool KeepsLock>
PyMethodDef direct{"direct", reinterpret_cast<void*>(call<KeepsLock>), kTakesArray, nullptr};

// As in _ffi/crossings.py. It is the trainer's context.
struct Callbacks {
  PyObject* keep;
  PyObject* describe;
  PyObject* release;
  std::uint64_t last_token;
};

class PythonsLock {
 public:
  PythonsLock() = default;
  ~PythonsLock() { PyGILState_Release(state_); }
  PythonsLock(const PythonsLock&) = delete;
  PythonsLock& operator=(const PythonsLock&) = delete;

 private:
  const int state_ = PyGILState_Ensure();
};

// Of one of shardkeep_fallible's: whether it holds anything under the token, or an error.
sk_error* take(PyObject* result, std::uint64_t offered, std::uint64_t* token) {
  void* const outcome = PyLong_AsVoidPtr(result);
  Py_DecRef(result);
  if (reinterpret_cast<std::uintptr_t>(outcome) != 1) return static_cast<sk_error*>(outcome);
  *token = offered;
  return nullptr;
}

}  // namespace

extern "C" SK_EXPORT PyObject* shardkeep_direct(PyObject* address, int keeps_lock) {
  return PyCFunction_NewEx(keeps_lock != 0 ? &direct<true> : &direct<false>, address, nullptr);
}

extern "C" SK_EXPORT sk_error* shardkeep_keep(Callbacks* own, std::uint64_t* token) {
  const PythonsLock lock;
  const std::uint64_t offered = ++own->last_token;
  return take(PyObject_CallFunction(own->keep, "K", offered), offered, token);
}

extern "C" SK_EXPORT sk_error* shardkeep_describe(Callbacks* own, const sk_query* query,
                                                  sk_state* state, std::uint64_t* token) {
  const PythonsLock lock;
  const std::uint64_t offered = ++own->last_token;
  return take(PyObject_CallFunction(own->describe, "KIKK", offered, query->parts, query, state),
              offered, token);
}

extern "C" SK_EXPORT void shardkeep_release(Callbacks* own, std::uint64_t token) {
  const PythonsLock lock;
  Py_DecRef(PyObject_CallFunction(own->release, "K", token));
}
