/* Fast paths for the usual calls of `region`, `kernel`, `parallel_for` and `parallel_reduce`, which
 * avoid those functions' Python frames. Any other call goes to the Python function. */
#include "calls.h"

/* Handles `region("name")` and `kernel("name")`. The wrapper's `spans` is the span to copy. */
static PyObject *shortcut_call(PyObject *object, PyObject *const *args, size_t count,
                               PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (PyVectorcall_NARGS(count) == 1 && !names && PyUnicode_CheckExact(args[0]))
        return span_like((Span *)self->spans, args[0]);
    return PyObject_Vectorcall(self->target, args, count, names);
}

PyObject *annotation_shortcut(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *model;
    if (!PyArg_ParseTuple(args, "OO", &function, &model)) return NULL;
    PyObject *wrapper_args = PyTuple_Pack(3, function, model, function);
    PyObject *self =
        wrapper_args ? wrapper_new(&TracedType, wrapper_args, &SpanType, shortcut_call) : NULL;
    Py_XDECREF(wrapper_args);
    return self;
}

/* Handles `parallel_for(name, range, body, *values)` and `parallel_reduce`, with no option but
 * `space`. Like the Python function, it tries each shortcut that is cached for the body, until one
 * returns something other than the sentinel `miss`. The wrapper's `spans` is the tuple
 * ({id(body's code): shortcuts}, options, miss). */
static PyObject *pattern_call(PyObject *object, PyObject *const *args, size_t count,
                              PyObject *names) {
    enum { BODY = 2, FIRST_VALUE = 3 }; /* indexes in `args` */
    Wrapper *self = (Wrapper *)object;
    Py_ssize_t value_count = PyVectorcall_NARGS(count) - FIRST_VALUE;
    bool is_usual =
        value_count >= 0 && PyFunction_Check(args[BODY]) &&
        (!names || (PyTuple_GET_SIZE(names) == 1 &&
                    !PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "space")));
    PyObject *cache = PyTuple_GET_ITEM(self->spans, 0);
    PyObject *miss = PyTuple_GET_ITEM(self->spans, 2);
    PyObject *shortcuts =
        is_usual ? lookup_by_address(cache, PyFunction_GET_CODE(args[BODY])) : NULL;
    PyObject *values = shortcuts ? PyTuple_New(value_count) : NULL;
    PyObject *result = miss;
    for (Py_ssize_t i = 0; values && i < value_count; i++)
        PyTuple_SET_ITEM(values, i, Py_NewRef(args[FIRST_VALUE + i]));
    for (Py_ssize_t i = 0; values && result == miss && i < PyTuple_GET_SIZE(shortcuts); i++) {
        PyObject *options = PyTuple_GET_ITEM(self->spans, 1);
        PyObject *space = names ? args[FIRST_VALUE + value_count] : Py_None;
        PyObject *arguments[] = {options, args[0], args[1], args[BODY], values, space};
        result = PyObject_Vectorcall(PyTuple_GET_ITEM(shortcuts, i), arguments, 6, NULL);
        if (result == miss) Py_DECREF(result);
    }
    Py_XDECREF(values);
    Py_XDECREF(shortcuts);
    if (result != miss) return result;
    return PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->target, args, count, names);
}

PyObject *pattern_shortcut(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *cache, *options, *miss;
    if (!PyArg_ParseTuple(args, "OO!OO", &function, &PyDict_Type, &cache, &options, &miss))
        return NULL;
    PyObject *wrapper_args = Py_BuildValue("O(OOO)O", function, cache, options, miss, function);
    PyObject *self =
        wrapper_args ? wrapper_new(&TracedType, wrapper_args, &PyTuple_Type, pattern_call) : NULL;
    Py_XDECREF(wrapper_args);
    return self;
}

/* The first members of every NumPy array. They are part of NumPy's ABI, and the same in versions 1
 * and 2. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    void *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

/* Whether a value matches a form, which is (type,), or for an ndarray (type, dtype, ndim,
 * flags). */
static bool has_form(PyObject *value, PyObject *form) {
    if ((PyObject *)Py_TYPE(value) != PyTuple_GET_ITEM(form, 0)) return false;
    if (PyTuple_GET_SIZE(form) == 1) return true;
    const Array *array = (const Array *)value;
    return array->dtype == PyTuple_GET_ITEM(form, 1) &&
           array->ndim == PyLong_AsLong(PyTuple_GET_ITEM(form, 2)) &&
           array->flags == PyLong_AsLong(PyTuple_GET_ITEM(form, 3));
}

/* Checks that a launch's values have the same types as an earlier launch's, faster than numba's own
 * type dispatch does. */
PyObject *have_forms(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!count || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != count - 1)
        Py_RETURN_FALSE;
    for (Py_ssize_t i = 1; i < count; i++)
        if (!has_form(args[i], PyTuple_GET_ITEM(args[0], i - 1))) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}
