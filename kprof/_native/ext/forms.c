/* Telling that a launch's values have the types of an earlier one's, faster than numba can. */
#include "engine.h"

/* How every NumPy array begins. It is part of NumPy's ABI, and the same in versions 1 and 2. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    void *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

/* A form is (type,), or for an ndarray (type, dtype, ndim, flags). */
static bool fits(PyObject *value, PyObject *form) {
    if ((PyObject *)Py_TYPE(value) != PyTuple_GET_ITEM(form, 0)) return false;
    if (PyTuple_GET_SIZE(form) == 1) return true;
    const Array *array = (const Array *)value;
    return array->dtype == PyTuple_GET_ITEM(form, 1) &&
           array->ndim == PyLong_AsLong(PyTuple_GET_ITEM(form, 2)) &&
           array->flags == PyLong_AsLong(PyTuple_GET_ITEM(form, 3));
}

PyObject *have_forms(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!count || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != count - 1) Py_RETURN_FALSE;
    for (Py_ssize_t i = 1; i < count; i++)
        if (!fits(args[i], PyTuple_GET_ITEM(args[0], i - 1))) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}
