/* Events with more than a name. Python gives the record's fields, and a builder, which is called
 * with the time, pid and track if a listener wants the event. */
#include "engine.h"

enum { MAX_FIELDS = 10 };

/* Appends (tag, value) pairs. A span as a value stands for its label. */
static int add_fields(PyObject *pairs, kp_field *fields, unsigned *count) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i++) {
        PyObject *value;
        if (*count == MAX_FIELDS) return PyErr_BadArgument() - 1;
        kp_field *field = &fields[(*count)++];
        if (!PyArg_Parse(PyTuple_GET_ITEM(pairs, i), "(IO)", &field->tag, &value)) return -1;
        field->value = PyObject_TypeCheck(value, &SpanType) ? span_label((Span *)value)
                                                            : PyLong_AsUnsignedLongLong(value);
        if (PyErr_Occurred()) return -1;
    }
    return 0;
}

PyObject *open_detailed(PyObject *Py_UNUSED(module), PyObject *args) {
    Span *span;
    PyObject *pairs, *build;
    if (!PyArg_ParseTuple(args, "O!O!O", &SpanType, &span, &PyTuple_Type, &pairs, &build))
        return NULL;
    kp_field fields[MAX_FIELDS];
    kp_record record = {.fields = fields, .field_count = declared_fields(span, fields)};
    if (kp_watchers()) {
        Here *here = add_fields(pairs, fields, &record.field_count) < 0 ? NULL : find_here();
        if (!here || open_span_with(here, span, &record, build == Py_None ? span->name : build) < 0)
            return NULL;
    }
    return Py_BuildValue("KI", (unsigned long long)record.event_id, record.upto);
}

PyObject *emit(PyObject *Py_UNUSED(module), PyObject *args) {
    kp_field fields[MAX_FIELDS];
    kp_record record = {.fields = fields};
    PyObject *subject, *pairs, *build;
    if (!PyArg_ParseTuple(args, "bOO!IO", &record.kind, &subject, &PyTuple_Type, &pairs,
                          &record.upto, &build))
        return NULL;
    Here *here = add_fields(pairs, fields, &record.field_count) < 0 ? NULL : find_here();
    if (!here) return NULL;
    Span *span = PyObject_TypeCheck(subject, &SpanType) ? (Span *)subject : NULL;
    record.label = span ? span_label(span) : 0;
    kprof_emit(here->thread, here->track, &record);
    if (listeners_can_hear(here) && deliver(here, &record, span ? span->category : 0, build, 0) < 0)
        return NULL;
    Py_RETURN_NONE;
}
