// Callables for _ffi/calls.py that catch what Python code cannot: a signal's handler may raise on
// entry to a function, before its `try`.
#include "python.h"
#include "shardkeep/types.h"

namespace {

constexpr int kTakesTuple = 1;  // METH_VARARGS
constexpr int kHandlerAttempts = 8;

PyObject* take_exception() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return value;
}

// In the main thread's next Python code, as if its signal had come then. Takes the reference.
PyObject* raise_later(PyObject* exception) {
  const auto raise_now = [](void* pending) {
    auto* const value = static_cast<PyObject*>(pending);
    PyObject* const type = PyObject_Type(value);
    PyErr_SetObject(type, value);
    Py_DecRef(type);
    Py_DecRef(value);
    return -1;
  };
  Py_AddPendingCall(raise_now, exception);
  return Py_BuildValue("");
}

// `parts` are the function, a handler for its exception, and what to call if that keeps raising.
PyObject* call_fallible(PyObject* parts, PyObject* arguments) {
  PyObject* result = PyObject_CallObject(PyTuple_GetItem(parts, 0), arguments);
  for (int attempt = 1; result == nullptr && attempt <= kHandlerAttempts; ++attempt) {
    PyObject* const exception = take_exception();
    result = attempt < kHandlerAttempts
                 ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, 1), exception, nullptr)
                 : PyObject_CallObject(PyTuple_GetItem(parts, 2), nullptr);
    Py_DecRef(exception);
  }
  return result;
}

PyObject* call_infallible(PyObject* function, PyObject* arguments) {
  PyObject* const result = PyObject_CallObject(function, arguments);
  return result != nullptr ? result : raise_later(take_exception());
}

// As sys.unraisablehook. With no frame the interpreter is exiting, and nothing is left to
// interrupt.
PyObject* report_unraisable(PyObject* earlier_hook, PyObject* arguments) {
  PyObject* const report = PyTuple_GetItem(arguments, 0);
  PyObject* const value = report != nullptr ? PyObject_GetAttrString(report, "exc_value") : nullptr;
  if (value == nullptr) return nullptr;
  if (PyErr_GivenExceptionMatches(value, PyExc_KeyboardInterrupt) != 0 &&
      PyEval_GetFrame() != nullptr) {
    return raise_later(value);
  }
  Py_DecRef(value);
  return PyObject_CallObject(earlier_hook, arguments);
}

PyMethodDef fallible{"fallible", reinterpret_cast<void*>(call_fallible), kTakesTuple, nullptr};
PyMethodDef infallible{"infallible", reinterpret_cast<void*>(call_infallible), kTakesTuple,
                       nullptr};
PyMethodDef unraisable{"shardkeep_unraisablehook", reinterpret_cast<void*>(report_unraisable),
                       kTakesTuple, nullptr};

}  // namespace

extern "C" SK_EXPORT PyObject* shardkeep_fallible(PyObject* parts) {
  return PyCFunction_NewEx(&fallible, parts, nullptr);
}

extern "C" SK_EXPORT PyObject* shardkeep_infallible(PyObject* function) {
  return PyCFunction_NewEx(&infallible, function, nullptr);
}

extern "C" SK_EXPORT PyObject* shardkeep_unraisablehook(PyObject* earlier_hook) {
  return PyCFunction_NewEx(&unraisable, earlier_hook, nullptr);
}
