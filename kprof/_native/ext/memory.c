/* Connecting NumPy's and numba's allocators to libkprof.
 *
 * A NumPy handler holds for one context only, and a program may have its own. But whichever handler
 * serves it, NumPy tells tracemalloc of every block, on every thread, so kprof listens there. */
#include "engine.h"

#include "blocks.h"

enum { NUMPY_DOMAIN = 389047 /* numpy.lib.tracemalloc_domain */, NOT_TRACING = -2 };

static _Atomic bool heard;

static int track(unsigned domain, uintptr_t address, size_t size) {
    int result = PyTraceMalloc_Track(domain, address, size);
    if (!atomic_load_explicit(&heard, memory_order_relaxed) && domain == NUMPY_DOMAIN) heard = true;
    /* At -1, NumPy frees the block again without a word. */
    if (domain == NUMPY_DOMAIN && result != -1) kprof_block_allocated(address, size, false);
    return result;
}

static int untrack(unsigned domain, uintptr_t address) {
    if (domain == NUMPY_DOMAIN) kprof_block_freed(address);
    /* Told that tracemalloc is off, NumPy 2.5 would not report the new place of a resized block. */
    int result = PyTraceMalloc_Untrack(domain, address);
    return result == NOT_TRACING ? 0 : result;
}

PyObject *watch_numpy(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *numpy;
    int watch;
    if (!PyArg_ParseTuple(args, "O!p", &PyModule_Type, &numpy, &watch)) return NULL;
    const void *inside = PyModule_GetDef(numpy);
    /* Releases first: no block may be seen that could end unseen. */
    return PyBool_FromLong(
        inside &&
        redirect_import(inside, "PyTraceMalloc_Untrack",
                        (uintptr_t)(watch ? untrack : PyTraceMalloc_Untrack)) &&
        redirect_import(inside, "PyTraceMalloc_Track",
                        (uintptr_t)(watch ? track : PyTraceMalloc_Track)));
}

PyObject *heard_numpy(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(heard);
}

PyObject *watch_nrt(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    int checking;
    if (!PyArg_ParseTuple(args, "Kp", &address, &checking)) return NULL;
    kp_nrt_allocator *stand_in = kprof_watch_nrt((kp_nrt_allocator *)(uintptr_t)address, checking);
    return PyLong_FromUnsignedLongLong((uintptr_t)stand_in);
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
