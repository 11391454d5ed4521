/* What the C objects that wrap a Python callable share. */
#ifndef KPROF_CALLS_H
#define KPROF_CALLS_H

#include "engine.h"

/* The layout of `engine.traced` and `engine.hook` objects, and of the shortcuts. A wrapper calls
 * `target`, and binds to an instance as a function does. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target;
    /* traced: its span. hook: {id(instance): span or None}. For the shortcuts, see shortcuts.c. */
    PyObject *spans;
    /* traced: the Python wrapper that it imitates. hook: the function that finds the span for an
     * instance that is not in `spans`. */
    PyObject *helper;
    PyObject *weak_references;
} Wrapper;

/* Creates a wrapper from the arguments (target, spans, helper). */
PyObject *wrapper_new(PyTypeObject *type, PyObject *args, PyTypeObject *spans_type,
                      vectorcallfunc vectorcall);
int wrapper_traverse(Wrapper *self, visitproc visit, void *arg);
void wrapper_dealloc(Wrapper *self);
PyObject *wrapper_bind(PyObject *self, PyObject *instance, PyObject *type);

#define WRAPPER_SLOTS                                                                   \
    .tp_basicsize = sizeof(Wrapper),                                                    \
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |  \
                Py_TPFLAGS_METHOD_DESCRIPTOR,                                           \
    .tp_vectorcall_offset = offsetof(Wrapper, vectorcall),                              \
    .tp_weaklistoffset = offsetof(Wrapper, weak_references),                            \
    .tp_call = PyVectorcall_Call, .tp_descr_get = wrapper_bind,                         \
    .tp_traverse = (traverseproc)wrapper_traverse, .tp_dealloc = (destructor)wrapper_dealloc

/* Returns a new reference to `table[id(object)]`, or NULL. A missing key sets no exception. */
static inline PyObject *lookup_by_address(PyObject *table, PyObject *object) {
    PyObject *key = PyLong_FromVoidPtr(object);
    PyObject *value = key ? dict_item(table, key) : NULL;
    Py_XDECREF(key);
    return value;
}

/* Makes a call inside a span, and returns its result. */
static inline PyObject *timed_call(Caller *caller, Span *span, uint8_t origin, vectorcallfunc call,
                                   PyObject *callable, PyObject *const *args, size_t count,
                                   PyObject *names) {
    uint64_t owner = new_owner();
    kp_track *track = caller->track;
    bool plain = span->label && is_plain(span);
    if (plain)
        kprof_begin_plain(caller->thread, track, owner, span->callable_id, span->label,
                          span->category | (unsigned)origin << 8);
    else if (open_call_span(caller, span, owner, &(Call){callable, args, count, names, origin}) < 0)
        return NULL;
    PyObject *result = call(callable, args, count, names);
    /* Take the fast path if this span is still the innermost on the track, as it nearly always
     * is. */
    if (plain && caller_is_valid(caller, PyThreadState_Get()) && caller->track == track &&
        !track->too_deep_spans && track->depth && track->frames[track->depth - 1].owner == owner)
        kprof_end_plain(caller->thread, track);
    else if (close_span(owner, 0) < 0)
        Py_CLEAR(result);
    return result;
}

#endif
