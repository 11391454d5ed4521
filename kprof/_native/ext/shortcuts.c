/* The usual calls of four public functions, without their Python frames. */
#include "calls.h"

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
