/* Events that carry more than a name, for kprof/core/detailed_events.py. Python passes the record's
 * fields and a builder. The builder is called with the time, pid and track id, and only if a
 * listener wants the event. */
#include "engine.h"

enum { MAX_FIELDS = 10 };

/* Appends a tuple of (tag, value) pairs to `fields`. A value that is a span is stored as its label.
 * Returns -1 with an exception on failure. */
static int add_fields(PyObject *pairs, kp_field *fields, unsigned *count) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i++) {
        PyObject *value;
        if (*count == MAX_FIELDS) {
            PyErr_BadArgument();
            return -1;
        }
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
        if (add_fields(pairs, fields, &record.field_count) < 0) return NULL;
        Caller *caller = current_caller();
        if (!caller) return NULL;
        PyObject *name_or_builder = build == Py_None ? span->name : build;
        if (open_span_with(caller, span, &record, name_or_builder) < 0) return NULL;
    }
    return Py_BuildValue("KI", (unsigned long long)record.event_id, record.upto);
}

PyObject *emit(PyObject *Py_UNUSED(module), PyObject *args) {
    kp_field fields[MAX_FIELDS];
    kp_record record = {.fields = fields};
    PyObject *span_or_none, *pairs, *build;
    if (!PyArg_ParseTuple(args, "bOO!IO", &record.kind, &span_or_none, &PyTuple_Type, &pairs,
                          &record.upto, &build))
        return NULL;
    if (add_fields(pairs, fields, &record.field_count) < 0) return NULL;
    Caller *caller = current_caller();
    if (!caller) return NULL;
    Span *span = PyObject_TypeCheck(span_or_none, &SpanType) ? (Span *)span_or_none : NULL;
    record.label = span ? span_label(span) : 0;
    kprof_emit(caller->thread, caller->track, &record);
    if (should_deliver(caller) && deliver(caller, &record, span ? span->category : 0, build, 0) < 0)
        return NULL;
    Py_RETURN_NONE;
}
