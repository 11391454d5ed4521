/* The Python module, and the hash table that its loops share. `_scan.pyi` describes the functions. */
#include "scan.h"

bool kp_map_grow(kp_map *map) {
    kp_map larger = {.count = map->count, .mask = map->entries ? map->mask * 4 + 3 : 511};
    larger.shift = __builtin_clzll(larger.mask);
    if (!(larger.entries = PyMem_Calloc(larger.mask + 1, sizeof(kp_entry))))
        return PyErr_NoMemory();
    for (size_t i = 0; map->entries && i <= map->mask; i++) {
        kp_entry entry = map->entries[i];
        if (entry.value) *kp_find(&larger, entry.first, entry.second) = entry;
    }
    PyMem_Free(map->entries);
    *map = larger;
    return true;
}

static PyMethodDef functions[] = {
    {"hash", kp_hash, METH_VARARGS, NULL},
    {"decode", kp_decode, METH_VARARGS, NULL},
    {"merge", kp_merge, METH_VARARGS, NULL},
    {"pair", kp_pair, METH_VARARGS, NULL},
    {"cover", kp_cover, METH_VARARGS, NULL},
    {"declare", kp_declare, METH_VARARGS, NULL},
    {0},
};

static int add_constants(PyObject *module) {
    if (PyModule_AddIntConstant(module, "FRAME_WORDS", (long)kp_frame_words) < 0 ||
        PyModule_AddIntConstant(module, "SPAN_WORDS", (long)kp_span_words) < 0)
        return -1;
    return PyModule_AddIntConstant(module, "SUM_WORDS", (long)kp_sum_words);
}

/* The module has no state: each call works only on its arguments. */
static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)add_constants},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit__scan(void) { return PyModuleDef_Init(&definition); }
