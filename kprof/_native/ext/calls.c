/* Timing calls without a Python frame: decorated functions, hooked methods, and ufuncs. */
#include "engine.h"

#include <pthread.h>

enum { STACK_RESERVE = 64 * 1024 };

static inline PyObject *timed_call(Here *here, Span *span, uint8_t origin, vectorcallfunc call,
                                   PyObject *callable, PyObject *const *args, size_t count,
                                   PyObject *names) {
    uint64_t owner = new_owner();
    kp_track *track = here->track;
    bool plain = span->label && (span->bytes & span->flops) < 0 && !(kp_watchers() & KP_WATCH_LISTENERS);
    if (plain)
        kprof_begin_plain(here->thread, track, owner, span->subject, span->label,
                          span->category | (unsigned)origin << 8);
    else if (open_span(here, span, owner, origin) < 0)
        return NULL;
    PyObject *result = call(callable, args, count, names);
    /* Nearly always the call has left its track as it found it. */
    if (plain && still_holds(here, PyThreadState_Get()) && here->track == track && !track->overflow &&
        track->depth && track->frames[track->depth - 1].owner == owner)
        kprof_end_plain(here->thread, track);
    else if (close_span(owner, 0) < 0)
        Py_CLEAR(result);
    return result;
}

/* A call that kprof found by itself is left out if an annotation already times it, or if the
 * compiler made it. */
static PyObject *found_call(PyObject *span, PyObject *subject, vectorcallfunc call,
                            PyObject *callable, PyObject *const *args, size_t count,
                            PyObject *names) {
    if (!PyObject_TypeCheck(span, &SpanType)) return call(callable, args, count, names);
    Here *here = find_here();
    if (!here) return NULL;
    if (here->track->depth) {
        const kp_frame *top = &here->track->frames[here->track->depth - 1];
        if (top->subject == (uintptr_t)subject || top->category == KP_COMPILE)
            return call(callable, args, count, names);
    }
    return timed_call(here, (Span *)span, KP_BEGIN_HOOK, call, callable, args, count, names);
}

/* Traced and Hook: both call `target`, and both bind like a function. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target;
    PyObject *spans;  /* Traced: its span. Hook: {id(self): span or None} */
    PyObject *helper; /* Traced: the Python wrapper it stands for. Hook: what fills `spans` */
    PyObject *weak_references;
} Wrapper;

static PyObject *wrapper_new(PyTypeObject *type, PyObject *args, PyTypeObject *spans_type,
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

/* No tp_clear: the members never change, so any cycle runs through something that has one. */
static int wrapper_traverse(Wrapper *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->spans);
    Py_VISIT(self->helper);
    return 0;
}

static void wrapper_dealloc(Wrapper *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->target);
    Py_XDECREF(self->spans);
    Py_XDECREF(self->helper);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *wrapper_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return !instance || instance == Py_None ? Py_NewRef(self) : PyMethod_New(self, instance);
}

#define WRAPPER_SLOTS                                                                   \
    .tp_basicsize = sizeof(Wrapper),                                                    \
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |  \
                Py_TPFLAGS_METHOD_DESCRIPTOR,                                           \
    .tp_vectorcall_offset = offsetof(Wrapper, vectorcall),                              \
    .tp_weaklistoffset = offsetof(Wrapper, weak_references),                            \
    .tp_call = PyVectorcall_Call, .tp_descr_get = wrapper_bind,                         \
    .tp_traverse = (traverseproc)wrapper_traverse, .tp_dealloc = (destructor)wrapper_dealloc

/* Recursion through a C wrapper uses the C stack, and before 3.12 Python does not watch that. */
static inline bool stack_is_nearly_full(void) {
#if PY_VERSION_HEX < 0x030C0000 && defined(__linux__)
    static _Thread_local uintptr_t lowest KP_FAST_TLS;
    if (KP_UNLIKELY(!lowest)) {
        pthread_attr_t attributes;
        void *address = NULL;
        size_t size = 0;
        if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
            pthread_attr_getstack(&attributes, &address, &size);
            pthread_attr_destroy(&attributes);
        }
        lowest = size > 8 * STACK_RESERVE ? (uintptr_t)address : 1;
    }
    return (uintptr_t)__builtin_frame_address(0) - lowest < STACK_RESERVE;
#else
    return false;
#endif
}

static PyObject *traced_call(PyObject *object, PyObject *const *args, size_t count,
                             PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (KP_UNLIKELY(stack_is_nearly_full()))
        return PyErr_Format(PyExc_RecursionError, "recursion through a kprof decorator filled the "
                            "C stack; use `with kprof.region(...)` inside the function");
    /* Whoever called us checks the result, so a function's need not be checked twice. */
    vectorcallfunc call = PyFunction_Check(self->target) ? ((PyFunctionObject *)self->target)->vectorcall
                                                         : PyObject_Vectorcall;
    if (!kp_watchers()) return call(self->target, args, count, names);
    Here *here = find_here();
    if (!here) return NULL;
    return timed_call(here, (Span *)self->spans, KP_BEGIN_CALL, call, self->target, args, count, names);
}

static PyObject *traced_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return wrapper_new(type, args, &SpanType, traced_call);
}

/* All but these come from the Python wrapper, `__class__` included, so that inspect, cloudpickle
 * and frameworks see the function that the Python engine would have returned. */
static PyObject *traced_getattr(PyObject *self, PyObject *name) {
    static const char *own[] = {"__call__", "__get__", "__reduce__", "__reduce_ex__"};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, own[i]) == 0)
            return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(((Wrapper *)self)->helper, name);
}

static int traced_setattr(Wrapper *self, PyObject *name, PyObject *value) {
    return PyObject_SetAttr(self->helper, name, value);
}

static PyObject *traced_repr(Wrapper *self) { return PyObject_Repr(self->helper); }

static PyObject *traced_reduce(Wrapper *self, PyObject *Py_UNUSED(unused)) {
    if (PyFunction_Check(self->helper)) return PyObject_GetAttrString(self->helper, "__qualname__");
    return PyObject_CallMethod(self->helper, "__reduce__", NULL);
}

static PyMethodDef traced_methods[] = {
    {"__reduce__", METHOD(traced_reduce), METH_NOARGS, NULL},
    {"__reduce_ex__", METHOD(traced_reduce), METH_O, NULL},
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
};

/* `region("name")` and `kernel("name")`, without the Python function that takes their other forms. */
static PyObject *shortcut_call(PyObject *object, PyObject *const *args, size_t count,
                               PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (PyVectorcall_NARGS(count) == 1 && !names && PyUnicode_CheckExact(args[0]))
        return span_like((Span *)self->spans, args[0]);
    return PyObject_Vectorcall(self->target, args, count, names);
}

PyObject *shortcut(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *model;
    if (!PyArg_ParseTuple(args, "OO", &function, &model)) return NULL;
    PyObject *parts = PyTuple_Pack(3, function, model, function);
    PyObject *self = parts ? wrapper_new(&TracedType, parts, &SpanType, shortcut_call) : NULL;
    Py_XDECREF(parts);
    return self;
}

static PyObject *lookup_by_address(PyObject *table, PyObject *object) {
    PyObject *key = PyLong_FromVoidPtr(object);
    PyObject *found = key ? Py_XNewRef(PyDict_GetItem(table, key)) : NULL;
    Py_XDECREF(key);
    return found;
}

/* `parallel_for` and `parallel_reduce` with no option but `space`: their loop over the shortcuts
 * known for a body, without their Python frame. `spans` is (shortcuts by code, job, miss). */
static PyObject *pattern_call(PyObject *object, PyObject *const *args, size_t count,
                              PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    Py_ssize_t given = PyVectorcall_NARGS(count) - 3;
    bool plain = given >= 0 && PyFunction_Check(args[2]) &&
                 (!names || (PyTuple_GET_SIZE(names) == 1 &&
                             !PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "space")));
    PyObject *known = PyTuple_GET_ITEM(self->spans, 0), *miss = PyTuple_GET_ITEM(self->spans, 2);
    PyObject *forms = plain ? lookup_by_address(known, PyFunction_GET_CODE(args[2])) : NULL;
    PyObject *values = forms ? PyTuple_New(given) : NULL, *result = miss;
    for (Py_ssize_t i = 0; values && i < given; i++)
        PyTuple_SET_ITEM(values, i, Py_NewRef(args[3 + i]));
    for (Py_ssize_t i = 0; values && result == miss && i < PyTuple_GET_SIZE(forms); i++) {
        PyObject *passed[] = {PyTuple_GET_ITEM(self->spans, 1), args[0], args[1], args[2], values,
                              names ? args[3 + given] : Py_None};
        result = PyObject_Vectorcall(PyTuple_GET_ITEM(forms, i), passed, 6, NULL);
        if (result == miss) Py_DECREF(result);
    }
    Py_XDECREF(values);
    Py_XDECREF(forms);
    if (result != miss) return result;
    return PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->target, args, count, names);
}

PyObject *pattern(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *known, *job, *miss;
    if (!PyArg_ParseTuple(args, "OO!OO", &function, &PyDict_Type, &known, &job, &miss)) return NULL;
    PyObject *parts = Py_BuildValue("O(OOO)O", function, known, job, miss, function);
    PyObject *self = parts ? wrapper_new(&TracedType, parts, &PyTuple_Type, pattern_call) : NULL;
    Py_XDECREF(parts);
    return self;
}

static PyObject *hook_call(PyObject *object, PyObject *const *args, size_t count, PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (!kp_watchers() || !PyVectorcall_NARGS(count))
        return PyObject_Vectorcall(self->target, args, count, names);
    PyObject *span = lookup_by_address(self->spans, args[0]);
    if (!span && !PyErr_Occurred()) span = PyObject_Vectorcall(self->helper, args, count, NULL);
    if (!span) return NULL;
    PyObject *result =
        found_call(span, args[0], PyObject_Vectorcall, self->target, args, count, names);
    Py_DECREF(span);
    return result;
}

static PyObject *hook_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return wrapper_new(type, args, &PyDict_Type, hook_call);
}

static PyMemberDef hook_members[] = {
    {"__wrapped__", T_OBJECT, offsetof(Wrapper, target), READONLY, NULL},
    {0},
};

PyTypeObject HookType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kprof._native._engine.hook",
    WRAPPER_SLOTS,
    .tp_new = hook_new,
    .tp_members = hook_members,
};

/* A NumPy ufunc has no class to hook, but each one carries its own vectorcall pointer. Swapping
 * that keeps the object's type and identity. {id(object): (object, span, original pointer)} */
static PyObject *intercepted;

static vectorcallfunc *pointer_in(PyObject *object) {
    return (vectorcallfunc *)((char *)object + Py_TYPE(object)->tp_vectorcall_offset);
}

static vectorcallfunc original_of(PyObject *entry) {
    return (vectorcallfunc)(uintptr_t)PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 2));
}

static PyObject *intercepted_call(PyObject *object, PyObject *const *args, size_t count,
                                  PyObject *names) {
    PyObject *entry = lookup_by_address(intercepted, object);
    if (!entry) return PyErr_NoMemory();
    PyObject *result = found_call(PyTuple_GET_ITEM(entry, 1), object, original_of(entry), object,
                                  args, count, names);
    Py_DECREF(entry);
    return result;
}

PyObject *intercept(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *span;
    if (!PyArg_ParseTuple(args, "OO!", &object, &SpanType, &span)) return NULL;
    vectorcallfunc original = PyVectorcall_Function(object);
    if (!original || original == intercepted_call) Py_RETURN_NONE;
    if (!intercepted && !(intercepted = PyDict_New())) return NULL;
    PyObject *key = PyLong_FromVoidPtr(object);
    PyObject *entry = Py_BuildValue("OOK", object, span, (unsigned long long)(uintptr_t)original);
    bool stored = key && entry && PyDict_SetItem(intercepted, key, entry) == 0;
    Py_XDECREF(key);
    Py_XDECREF(entry);
    if (!stored) return NULL;
    *pointer_in(object) = intercepted_call;
    Py_RETURN_NONE;
}

PyObject *end_intercepts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *entry;
    for (Py_ssize_t at = 0; intercepted && PyDict_Next(intercepted, &at, NULL, &entry);)
        *pointer_in(PyTuple_GET_ITEM(entry, 0)) = original_of(entry);
    if (intercepted) PyDict_Clear(intercepted);
    Py_RETURN_NONE;
}
