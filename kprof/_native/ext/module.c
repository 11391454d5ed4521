/* The module's definition, and the functions that only pass their arguments on to libkprof. */
#include "engine.h"

#include <errno.h>

#include "arrays.h"
#include "sampler_module.h"
#include "usage.h"

#define UNUSED_MODULE PyObject *Py_UNUSED(module)

#ifdef Py_GIL_DISABLED
PyMutex setup_mutex;
#endif

static PyObject *open_sink(UNUSED_MODULE, PyObject *args) {
    const char *prefix, *meta;
    Py_ssize_t meta_size;
    unsigned long long max_size;
    int worker, totals_only = false;
    kp_sink_filters filters = {0};
    if (!PyArg_ParseTuple(args, "yy#Kp|(yyy)p", &prefix, &meta, &meta_size, &max_size, &worker,
                          &filters.only, &filters.exclude, &filters.pause_marker, &totals_only))
        return NULL;
    filters.totals_only = totals_only;
    kp_text meta_text = {meta, (size_t)meta_size};
    int index = kprof_sink_open_filtered(prefix, meta_text, max_size, worker, &filters);
    if (index >= 0) return PyLong_FromLong(index);
    errno = -index;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* A PyArg_ParseTuple converter for a sink's index. */
static int sink_index(PyObject *object, void *result) {
    long index = PyLong_AsLong(object);
    *(int *)result = (int)index;
    if (index >= 0 && index < KP_MAX_SINKS) return 1;
    PyErr_SetString(PyExc_ValueError, "no such sink");
    return 0;
}

static PyObject *set_ending(UNUSED_MODULE, PyObject *args) {
    int index;
    unsigned int ending;
    if (!PyArg_ParseTuple(args, "O&I", sink_index, &index, &ending)) return NULL;
    kprof_sink_set_ending(index, ending);
    Py_RETURN_NONE;
}

static PyObject *update_usage(UNUSED_MODULE, PyObject *even_if_recent) {
    kprof_usage_update(even_if_recent == Py_True);
    Py_RETURN_NONE;
}

static PyObject *end_thread_usage(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    kprof_usage_end_thread();
    Py_RETURN_NONE;
}

static PyObject *thread_number(UNUSED_MODULE, PyObject *args) {
    int id;
    return PyArg_ParseTuple(args, "i", &id) ? PyLong_FromUnsignedLong(kprof_thread_number(id))
                                            : NULL;
}

static PyObject *watch_blocks(UNUSED_MODULE, PyObject *args) {
    int index, watch;
    if (!PyArg_ParseTuple(args, "O&p", sink_index, &index, &watch)) return NULL;
    kprof_sink_watch_blocks(index, watch);
    Py_RETURN_NONE;
}

static PyObject *close_sink(UNUSED_MODULE, PyObject *argument) {
    int index;
    if (!sink_index(argument, &index)) return NULL;
    kprof_sink_close(index);
    Py_RETURN_NONE;
}

static PyObject *write_meta(UNUSED_MODULE, PyObject *args) {
    PyObject *key, *value;
    Caller *caller = current_caller();
    if (!caller || !PyArg_ParseTuple(args, "UU", &key, &value)) return NULL;
    kp_text key_text, value_text;
    PyObject *key_bytes = encode_text(key, &key_text);
    PyObject *value_bytes = key_bytes ? encode_text(value, &value_text) : NULL;
    if (value_bytes) kprof_meta(caller->thread, key_text, value_text);
    Py_XDECREF(key_bytes);
    Py_XDECREF(value_bytes);
    return value_bytes ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_paused(UNUSED_MODULE, PyObject *paused) {
    Caller *caller = current_caller();
    if (!caller) return NULL;
    kprof_set_paused(caller->thread, paused == Py_True);
    Py_RETURN_NONE;
}

static PyObject *live_epoch(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLong(kp_watchers() ? kp_live_epoch() : 0);
}

static PyObject *next_epoch(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLong(kprof_next_epoch());
}

static PyObject *next_section_id(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLong(kprof_next_section_id());
}

static PyObject *kokkos_connected(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(kprof_kokkos_connected());
}

static PyObject *rewrite_kokkos_metadata(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    kprof_kokkos_repeat_notes();
    Py_RETURN_NONE;
}

static PyObject *now(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    Caller *caller = current_caller();
    return caller ? PyLong_FromLongLong(kprof_now(caller->thread)) : NULL;
}

static PyObject *set_time(UNUSED_MODULE, PyObject *ns) {
    long long value = ns == Py_None ? -1 : PyLong_AsLongLong(ns);
    if (PyErr_Occurred()) return NULL;
    kprof_set_time(value);
    Py_RETURN_NONE;
}

static PyObject *clock_name(UNUSED_MODULE, PyObject *Py_UNUSED(unused)) {
    return PyUnicode_FromString(kprof_clock_name());
}

static PyObject *read_clock(UNUSED_MODULE, PyObject *times) {
    Caller *caller = current_caller();
    long count = caller ? PyLong_AsLong(times) : -1;
    if (PyErr_Occurred()) return NULL;
    while (count-- > 0) kprof_now(caller->thread);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"push_region", METHOD(push_region), METH_FASTCALL | METH_KEYWORDS,
     "push_region($module, /, name)\n--\n\nBegin a region, which the next `pop_region` ends."},
    {"pop_region", pop_region, METH_NOARGS,
     "pop_region($module, /)\n--\n\nEnd the region of the last `push_region` on this track."},
    {"mark", METHOD(mark), METH_FASTCALL | METH_KEYWORDS,
     "mark($module, /, name)\n--\n\nRecord that something happened at this instant."},
    {"emit_section", emit_section, METH_VARARGS, NULL},
    {"open_detailed", open_detailed, METH_VARARGS, NULL},
    {"emit", emit, METH_VARARGS, NULL},
    {"annotation_shortcut", annotation_shortcut, METH_VARARGS, NULL},
    {"pattern_shortcut", pattern_shortcut, METH_VARARGS, NULL},
    {"have_forms", METHOD(have_forms), METH_FASTCALL, NULL},
    {"numbered_entry_point", numbered_entry_point, METH_VARARGS, NULL},
    {"intercept", intercept, METH_VARARGS, NULL},
    {"end_intercepts", end_intercepts, METH_NOARGS, NULL},
    {"set_result_check", set_result_check, METH_O, NULL},
    {"set_routes", set_routes, METH_VARARGS, NULL},
    {"set_task_finder", set_task_finder, METH_O, NULL},
    {"switch_track", switch_track, METH_O, NULL},
    {"current_call", current_call, METH_NOARGS, NULL},
    {"set_muted", set_muted, METH_O, NULL},
    {"is_delivering_queued", is_delivering_queued, METH_NOARGS, NULL},
    {"flush", flush, METH_NOARGS, NULL},
    {"native_symbols", native_symbols, METH_NOARGS, NULL},
    {"watch_parallel_for", watch_parallel_for, METH_VARARGS, NULL},
    {"name_loop", name_loop, METH_VARARGS, NULL},
    {"record_all_loops", record_all_loops, METH_O, NULL},
    {"emit_native_spans", emit_native_spans, METH_O, NULL},
    {"watch_blocks", watch_blocks, METH_VARARGS, NULL},
    {"watching_blocks", watching_blocks, METH_NOARGS, NULL},
    {"emit_native_blocks", emit_native_blocks, METH_O, NULL},
    {"watch_numpy", watch_numpy, METH_VARARGS, NULL},
    {"numpy_has_reported", numpy_has_reported, METH_NOARGS, NULL},
    {"watch_nrt", watch_nrt, METH_VARARGS, NULL},
    {"rename_block", rename_block, METH_VARARGS, NULL},
    {"set_allocation_site_rules", set_allocation_site_rules, METH_O, NULL},
    {"set_native_event_builder", set_native_event_builder, METH_O, NULL},
    {"open_sink", open_sink, METH_VARARGS, NULL},
    {"set_ending", set_ending, METH_VARARGS, NULL},
    {"update_usage", update_usage, METH_O, NULL},
    {"end_thread_usage", end_thread_usage, METH_NOARGS, NULL},
    {"thread_number", thread_number, METH_VARARGS, NULL},
    {"close_sink", close_sink, METH_O, NULL},
    {"write_meta", write_meta, METH_VARARGS, NULL},
    {"set_paused", set_paused, METH_O, NULL},
    {"live_epoch", live_epoch, METH_NOARGS, NULL},
    {"next_epoch", next_epoch, METH_NOARGS, NULL},
    {"next_section_id", next_section_id, METH_NOARGS, NULL},
    {"kokkos_connected", kokkos_connected, METH_NOARGS, NULL},
    {"rewrite_kokkos_metadata", rewrite_kokkos_metadata, METH_NOARGS, NULL},
    {"now", now, METH_NOARGS, NULL},
    {"set_time", set_time, METH_O, NULL},
    {"clock_name", clock_name, METH_NOARGS, NULL},
    {"read_clock", read_clock, METH_O, NULL},
    {0},
};

/* libkprof's state belongs to the whole process, so the module has single-phase initialisation, and
 * Python refuses to load it in an isolated subinterpreter. */
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "kprof._native._engine",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__engine(void) {
    PyObject *module = deliver_init() < 0 ? NULL : PyModule_Create(&definition);
    if (!module) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (PyModule_AddStringConstant(module, "NAME", "c") < 0 ||
        PyModule_AddFunctions(module, sampler_functions) < 0 ||
        PyModule_AddType(module, &SpanType) < 0 || PyModule_AddType(module, &TrackType) < 0 ||
        PyModule_AddType(module, &TracedType) < 0 || PyModule_AddType(module, &HookType) < 0)
        Py_CLEAR(module);
    if (module) kprof_kokkos_host();
    return module;
}
