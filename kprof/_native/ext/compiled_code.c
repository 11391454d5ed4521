/* The functions with which Python connects numba's compiled code to libkprof. */
#include "engine.h"

#include "compiled.h"

#define ADDRESS(pointer) ((unsigned long long)(uintptr_t)(pointer))

PyObject *native_symbols(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    static const uint32_t enabled = 1;
    return Py_BuildValue("{sKsKsKsKsKsKsKsK}",
                         "kprof_v1_enabled", ADDRESS(&enabled),
                         "kprof_v1_watchers", ADDRESS(&kprof_state.watchers),
                         "kprof_v1_begin", ADDRESS(kprof_v1_begin),
                         "kprof_v1_end", ADDRESS(kprof_v1_end),
                         "kprof_v1_push", ADDRESS(kprof_v1_push),
                         "kprof_v1_unwind", ADDRESS(kprof_v1_unwind),
                         "kprof_v1_pop", ADDRESS(kprof_v1_pop),
                         "kprof_v1_mark", ADDRESS(kprof_v1_mark));
}

PyObject *watch_parallel_for(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long original, exclusive;
    if (!PyArg_ParseTuple(args, "KK", &original, &exclusive)) return NULL;
    lock_setup();
    kp_parallel_for *wrapper = kprof_watch_parallel_for((kp_parallel_for *)(uintptr_t)original,
                                                        (kp_thread_number *)(uintptr_t)exclusive);
    unlock_setup();
    return PyLong_FromUnsignedLongLong(ADDRESS(wrapper));
}

PyObject *name_loop(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long body;
    Span *span;
    if (!PyArg_ParseTuple(args, "KO!", &body, &SpanType, &span)) return NULL;
    uint32_t label = intern_span(span);
    if (label) kprof_name_loop((uintptr_t)body, label);
    Py_RETURN_NONE;
}

PyObject *record_all_loops(PyObject *Py_UNUSED(module), PyObject *all) {
    kprof_record_all_loops(all == Py_True);
    Py_RETURN_NONE;
}

PyObject *emit_native_spans(PyObject *Py_UNUSED(module), PyObject *times) {
    static kp_site site;
    long count = PyLong_AsLong(times);
    if (PyErr_Occurred()) return NULL;
    while (count-- > 0) {
        uint64_t token = kprof_v1_begin(&site, NULL, 0, 0, -1, -1);
        if (token) kprof_v1_end(token);
    }
    Py_RETURN_NONE;
}
