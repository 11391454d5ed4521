/* `engine.traced`, which times the calls of a decorated function without adding a Python frame. */
#include "calls.h"

#include <pthread.h>
#include <stdatomic.h>

enum { STACK_RESERVE = 64 * 1024 }; /* bytes of C stack that are kept free */

PyObject *wrapper_new(PyTypeObject *type, PyObject *args, PyTypeObject *spans_type,
                      vectorcallfunc vectorcall) {
    PyObject *target, *spans, *helper;
    if (!PyArg_ParseTuple(args, "OO!O", &target, spans_type, &spans, &helper)) return NULL;
    Wrapper *self = (Wrapper *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = vectorcall;
    self->target = Py_NewRef(target);
    self->spans = Py_NewRef(spans);
    self->helper = Py_NewRef(helper);
    return (PyObject *)self;
}

/* There is no tp_clear. The members never change, so any reference cycle also runs through a
 * mutable object, which the collector can clear. */
int wrapper_traverse(Wrapper *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->spans);
    Py_VISIT(self->helper);
    return 0;
}

void wrapper_dealloc(Wrapper *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->target);
    Py_XDECREF(self->spans);
    Py_XDECREF(self->helper);
    Py_TYPE(self)->tp_free(self);
}

PyObject *wrapper_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return !instance || instance == Py_None ? Py_NewRef(self) : PyMethod_New(self, instance);
}

/* Recursion through a C wrapper uses the C stack, which Python before 3.12 does not check. */
static inline bool stack_is_nearly_full(void) {
#if PY_VERSION_HEX < 0x030C0000 && defined(__linux__)
    static _Thread_local uintptr_t stack_limit KP_FAST_TLS;
    if (KP_UNLIKELY(!stack_limit)) {
        pthread_attr_t attributes;
        void *address = NULL;
        size_t size = 0;
        if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
            pthread_attr_getstack(&attributes, &address, &size);
            pthread_attr_destroy(&attributes);
        }
        /* The address 1 turns the check off for a stack that is small, or whose size is unknown. */
        stack_limit = size > 8 * STACK_RESERVE ? (uintptr_t)address : 1;
    }
    return (uintptr_t)__builtin_frame_address(0) - stack_limit < STACK_RESERVE;
#else
    return false;
#endif
}

/* Set at most once, and never freed, so any thread can use it without a lock. */
static PyObject *_Atomic result_check;

PyObject *set_result_check(PyObject *Py_UNUSED(module), PyObject *check) {
    PyObject *unset = NULL;
    if (!atomic_compare_exchange_strong(&result_check, &unset, Py_NewRef(check))) Py_DECREF(check);
    Py_RETURN_NONE;
}

/* Calls a wrapper's target, and checks the result if it can be, or contain, a library's object. */
static PyObject *call_and_check(PyObject *object, PyObject *const *args, size_t count,
                                PyObject *names) {
    const unsigned long checked_types = Py_TPFLAGS_HEAPTYPE | Py_TPFLAGS_TUPLE_SUBCLASS |
                                        Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS;
    Wrapper *self = (Wrapper *)object;
    PyObject *result = PyObject_Vectorcall(self->target, args, count, names);
    if (!result || !(Py_TYPE(result)->tp_flags & checked_types)) return result;
    PyObject *returned = PyObject_CallFunctionObjArgs(result_check, self->spans, result, NULL);
    if (!returned) Py_CLEAR(result);
    Py_XDECREF(returned);
    return result;
}

static __attribute__((noinline)) PyObject *checked_call(Caller *caller, Wrapper *self,
                                                        PyObject *const *args, size_t count,
                                                        PyObject *names) {
    return timed_call(caller, (Span *)self->spans, KP_BEGIN_CALL, call_and_check, (PyObject *)self,
                      args, count, names);
}

/* Calls `_kprof_before_span()`, if the target's class has it: set-up that the span must leave out.
 * This runs before the first span that a wrapper records. Returns -1 with an exception. */
static __attribute__((noinline)) int prepare_target(Wrapper *self) {
    PyObject *type = (PyObject *)Py_TYPE(self->target);
    if (!(kp_watchers() & KP_WATCH_SINKS) || PyFunction_Check(self->target) ||
        !PyObject_HasAttrString(type, "_kprof_before_span"))
        return 0;
    PyObject *result = PyObject_CallMethod(type, "_kprof_before_span", NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *traced_call(PyObject *object, PyObject *const *args, size_t count,
                             PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (KP_UNLIKELY(stack_is_nearly_full()))
        return PyErr_Format(PyExc_RecursionError, "recursion through a kprof decorator filled the "
                            "C stack; use `with kprof.region(...)` inside the function");
    /* Call a Python function directly. PyObject_Vectorcall would check the result, which our own
     * caller does anyway. */
    vectorcallfunc call = PyFunction_Check(self->target)
                              ? ((PyFunctionObject *)self->target)->vectorcall
                              : PyObject_Vectorcall;
    if (!kp_watchers()) return call(self->target, args, count, names);
    if (KP_UNLIKELY(!((Span *)self->spans)->label) && prepare_target(self) < 0) return NULL;
    Caller *caller = current_caller();
    if (!caller) return NULL;
    /* The helper of a numba function is a proxy. Compiled code returns nothing that is pending. */
    if (KP_UNLIKELY(result_check) && PyFunction_Check(self->helper))
        return checked_call(caller, self, args, count, names);
    return timed_call(caller, (Span *)self->spans, KP_BEGIN_CALL, call, self->target, args, count,
                      names);
}

static PyObject *traced_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return wrapper_new(type, args, &SpanType, traced_call);
}

/* Every attribute except those listed here comes from the Python wrapper, even `__class__`. So
 * inspect, cloudpickle and frameworks see the function that the Python engine would have
 * returned. */
static PyObject *traced_getattr(PyObject *self, PyObject *name) {
    static const char *const own_attributes[] = {"__call__", "__get__", "__reduce__",
                                                 "__reduce_ex__", "__deepcopy__"};
    for (size_t i = 0; i < sizeof own_attributes / sizeof *own_attributes; i++)
        if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, own_attributes[i]) == 0)
            return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(((Wrapper *)self)->helper, name);
}

static int traced_setattr(Wrapper *self, PyObject *name, PyObject *value) {
    /* Calls go straight to the target, so it must have the new defaults too. */
    if (PyFunction_Check(self->helper) && PyUnicode_Check(name) &&
        (PyUnicode_CompareWithASCIIString(name, "__defaults__") == 0 ||
         PyUnicode_CompareWithASCIIString(name, "__kwdefaults__") == 0) &&
        PyObject_SetAttr(self->target, name, value) < 0)
        return -1;
    return PyObject_SetAttr(self->helper, name, value);
}

/* For `inspect.getattr_static`, which goes around `traced_getattr`. */
static PyObject *traced_dict(Wrapper *self, void *Py_UNUSED(closure)) {
    return PyObject_GetAttrString(self->helper, "__dict__");
}

/* Like a function or a numba dispatcher, a wrapper is its own copy. */
static PyObject *traced_copy(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return Py_NewRef(self);
}

static PyObject *traced_repr(Wrapper *self) { return PyObject_Repr(self->helper); }

/* A function is pickled by name, and a proxy in its own way. For a function that its name does not
 * lead to, see `_reduce_traced` in core/wrapping/__init__.py. */
static PyObject *traced_reduce(Wrapper *self, PyObject *Py_UNUSED(unused)) {
    if (PyFunction_Check(self->helper)) return PyObject_GetAttrString(self->helper, "__qualname__");
    return PyObject_CallMethod(self->helper, "__reduce__", NULL);
}

static PyMethodDef traced_methods[] = {
    {"__reduce__", METHOD(traced_reduce), METH_NOARGS, NULL},
    {"__reduce_ex__", METHOD(traced_reduce), METH_O, NULL},
    {"__copy__", METHOD(traced_copy), METH_NOARGS, NULL},
    {"__deepcopy__", METHOD(traced_copy), METH_O, NULL},
    {0},
};

static PyGetSetDef traced_getsets[] = {
    {"__dict__", (getter)traced_dict, NULL, NULL, NULL},
    {0},
};

PyTypeObject TracedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kprof._native._engine.traced",
    WRAPPER_SLOTS,
    .tp_new = traced_new,
    .tp_getattro = traced_getattr,
    .tp_setattro = (setattrofunc)traced_setattr,
    .tp_repr = (reprfunc)traced_repr,
    .tp_methods = traced_methods,
    .tp_getset = traced_getsets,
};
