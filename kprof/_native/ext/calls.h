/* What the objects that stand in for a Python callable share. */
#ifndef KPROF_CALLS_H
#define KPROF_CALLS_H

#include "engine.h"

/* Traced and Hook: both call `target`, and both bind like a function. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target;
    PyObject *spans;  /* Traced: its span. Hook: {id(self): span or None} */
    PyObject *helper; /* Traced: the Python wrapper it stands for. Hook: what fills `spans` */
    PyObject *weak_references;
} Wrapper;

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

static inline PyObject *lookup_by_address(PyObject *table, PyObject *object) {
    PyObject *key = PyLong_FromVoidPtr(object);
    PyObject *found = key ? Py_XNewRef(PyDict_GetItem(table, key)) : NULL;
    Py_XDECREF(key);
    return found;
}

static inline PyObject *timed_call(Here *here, Span *span, uint8_t origin, vectorcallfunc call,
                                   PyObject *callable, PyObject *const *args, size_t count,
                                   PyObject *names) {
    uint64_t owner = new_owner();
    kp_track *track = here->track;
    bool plain = span->label && is_plain(span);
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

#endif
