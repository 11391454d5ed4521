/* Connecting NumPy's and numba's allocators to libkprof.
 *
 * kprof does not install a NumPy memory handler: a handler applies to only one context, and the
 * program may have its own. Instead it intercepts NumPy's calls to tracemalloc, which NumPy makes
 * for every block, on every thread, with any handler. */
#include "engine.h"

#include "arrays.h"

enum {
    NUMPY_DOMAIN = 389047, /* numpy.lib.tracemalloc_domain */
    NOT_TRACING = -2,      /* what tracemalloc's functions return while it is off */
};

static _Atomic bool numpy_reported; /* whether NumPy has ever reported an allocation */

/* NumPy calls this in place of PyTraceMalloc_Track. */
static int track(unsigned domain, uintptr_t address, size_t size) {
    int result = PyTraceMalloc_Track(domain, address, size);
    if (!atomic_load_explicit(&numpy_reported, memory_order_relaxed) && domain == NUMPY_DOMAIN)
        numpy_reported = true;
    /* If the result is -1, NumPy frees the block at once, and does not report that. */
    if (domain == NUMPY_DOMAIN && result != -1) kprof_block_allocated(address, size, false);
    return result;
}

/* NumPy calls this in place of PyTraceMalloc_Untrack. */
static int untrack(unsigned domain, uintptr_t address) {
    if (domain == NUMPY_DOMAIN) kprof_block_freed(address);
    /* If NumPy 2.5 learns that tracemalloc is off, it does not report a resized block's new
     * address. So hide that. */
    int result = PyTraceMalloc_Untrack(domain, address);
    return result == NOT_TRACING ? 0 : result;
}

/* The caller holds `sinks.lock`, so two threads never change a page's protection at once. */
PyObject *watch_numpy(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *numpy;
    int watch;
    if (!PyArg_ParseTuple(args, "O!p", &PyModule_Type, &numpy, &watch)) return NULL;
    const void *inside = PyModule_GetDef(numpy);
    /* Redirect deallocations first, so that no block is recorded whose release could be missed. */
    return PyBool_FromLong(
        inside &&
        redirect_import(inside, "PyTraceMalloc_Untrack",
                        (uintptr_t)(watch ? untrack : PyTraceMalloc_Untrack)) &&
        redirect_import(inside, "PyTraceMalloc_Track",
                        (uintptr_t)(watch ? track : PyTraceMalloc_Track)));
}

PyObject *numpy_has_reported(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(numpy_reported);
}

PyObject *watch_nrt(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    int checking;
    if (!PyArg_ParseTuple(args, "Kp", &address, &checking)) return NULL;
    lock_setup();
    kp_nrt_allocator *wrapper = kprof_watch_nrt((kp_nrt_allocator *)(uintptr_t)address, checking);
    unlock_setup();
    return PyLong_FromUnsignedLongLong((uintptr_t)wrapper);
}

PyObject *rename_block(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    PyObject *name;
    kp_text text;
    if (!PyArg_ParseTuple(args, "KU", &address, &name)) return NULL;
    PyObject *bytes = encode_text(name, &text);
    if (!bytes) return NULL;
    kprof_block_rename((uintptr_t)address, text);
    Py_DECREF(bytes);
    Py_RETURN_NONE;
}

PyObject *emit_native_blocks(PyObject *Py_UNUSED(module), PyObject *times) {
    static char block;
    long count = PyLong_AsLong(times);
    if (PyErr_Occurred()) return NULL;
    while (count-- > 0) {
        kprof_block_allocated((uintptr_t)&block, sizeof block, false);
        kprof_block_freed((uintptr_t)&block);
    }
    Py_RETURN_NONE;
}

PyObject *watching_blocks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(kp_watching_blocks());
}
