// The part of Python's stable ABI that is used here, so that one build serves every Python.
#pragma once

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  void* function;  // whose type the flags give
  int flags;
  const char* doc;
};

extern PyObject* PyExc_KeyboardInterrupt;

int Py_AddPendingCall(int (*function)(void*), void* argument);
PyObject* Py_BuildValue(const char* format, ...);
void Py_DecRef(PyObject* object);
PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
int PyErr_GivenExceptionMatches(PyObject* given, PyObject* type);
void PyErr_NormalizeException(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_SetObject(PyObject* type, PyObject* value);
PyObject* PyEval_GetFrame();
void PyEval_RestoreThread(void* thread);
void* PyEval_SaveThread();
int PyException_SetTraceback(PyObject* exception, PyObject* traceback);
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyLong_AsVoidPtr(PyObject* number);
PyObject* PyLong_FromVoidPtr(void* pointer);
PyObject* PyObject_CallFunction(PyObject* callable, const char* format, ...);
PyObject* PyObject_CallFunctionObjArgs(PyObject* callable, ...);
PyObject* PyObject_CallObject(PyObject* callable, PyObject* arguments);
PyObject* PyObject_GetAttrString(PyObject* object, const char* name);
int PyObject_IsTrue(PyObject* object);
PyObject* PyObject_Type(PyObject* object);
PyObject* PyTuple_GetItem(PyObject* tuple, std::ptrdiff_t index);
}
// NOLINTEND(readability-identifier-naming)
