/* Building event objects, and handing them to Python listeners. */
#include "engine.h"

/* The order of EVENT_ATTRIBUTES in kprof/tracefile/layout.py. */
enum { TIME_NS, PID, TRACK_ID, NAME, DEV_ID, EVENT_ID, SECTION_ID, ATTRIBUTE_COUNT };

static PyObject *attribute_names[ATTRIBUTE_COUNT];
/* {kind * 256 + category: (event class, its attributes' indexes, ([since, callback], ...))} */
static PyObject *routes;
static PyObject *on_error;

int deliver_init(void) {
    static const char *names[] = {"time_ns", "pid",      "track_id",  "name",
                                  "dev_id",  "event_id", "section_id"};
    for (int i = 0; i < ATTRIBUTE_COUNT; i++)
        if (!(attribute_names[i] = PyUnicode_InternFromString(names[i]))) return -1;
    return 0;
}

PyObject *set_routes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *table, *handler;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &table, &handler)) return NULL;
    Py_XSETREF(on_error, Py_NewRef(handler));
    PyObject *old = routes;
    routes = Py_NewRef(table);
    if (PyDict_GET_SIZE(table)) atomic_fetch_or(&kprof_state.watchers, KP_WATCH_LISTENERS);
    else atomic_fetch_and(&kprof_state.watchers, ~(uint32_t)KP_WATCH_LISTENERS);
    Py_XDECREF(old); /* last: freeing a listener can run any code */
    Py_RETURN_NONE;
}

/* Sets the slots directly, which is several times cheaper than the frozen class's __init__. */
static PyObject *build_event(PyObject *route, const uint64_t *numbers, PyObject *name) {
    PyTypeObject *type = (PyTypeObject *)PyTuple_GET_ITEM(route, 0);
    PyObject *attributes = PyTuple_GET_ITEM(route, 1);
    PyObject *event = type->tp_alloc(type, 0);
    for (Py_ssize_t i = 0; event && i < PyBytes_GET_SIZE(attributes); i++) {
        int which = PyBytes_AS_STRING(attributes)[i];
        PyObject *value =
            which == NAME ? Py_NewRef(name) : PyLong_FromUnsignedLongLong(numbers[which]);
        if (!value || PyObject_GenericSetAttr(event, attribute_names[which], value) < 0)
            Py_CLEAR(event);
        Py_XDECREF(value);
    }
    return event;
}

/* The handler reports a listener's own fault, and raises what belongs to the program. */
static void handle_error(PyObject *entry, Pending *interrupt) {
    Pending error;
    PyErr_Fetch(&error.type, &error.value, &error.traceback);
    PyErr_NormalizeException(&error.type, &error.value, &error.traceback);
    if (error.traceback) PyException_SetTraceback(error.value, error.traceback);
    PyObject *result = PyObject_CallFunctionObjArgs(on_error, entry, error.value, NULL);
    Py_XDECREF(error.type);
    Py_XDECREF(error.value);
    Py_XDECREF(error.traceback);
    if (result) Py_DECREF(result);
    else if (interrupt->type || PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
    else PyErr_Fetch(&interrupt->type, &interrupt->value, &interrupt->traceback);
}

int deliver(Here *here, const kp_record *record, uint8_t category, PyObject *name,
            uint32_t dev_id) {
    PyObject *key = PyLong_FromLong(record->kind * 256 + category);
    if (!key) return -1;
    PyObject *route = Py_XNewRef(PyDict_GetItem(routes, key));
    Py_DECREF(key);
    if (!route) return 0;

    const uint64_t numbers[ATTRIBUTE_COUNT] = {
        [TIME_NS] = (uint64_t)record->time_ns, [PID] = kprof_state.pid,
        [TRACK_ID] = here->track->id,          [DEV_ID] = dev_id,
        [EVENT_ID] = record->event_id,         [SECTION_ID] = record->event_id,
    };
    PyObject *entries = PyTuple_GET_ITEM(route, 2), *event = NULL;
    Pending interrupt = {0};
    here->delivering = true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entries); i++) {
        PyObject *entry = PyTuple_GET_ITEM(entries, i);
        unsigned long since = PyLong_AsUnsignedLong(PyList_GET_ITEM(entry, 0));
        if (since <= record->after || since > record->upto) continue;
        PyObject *callback = Py_NewRef(PyList_GET_ITEM(entry, 1));
        if (!event) event = build_event(route, numbers, name);
        PyObject *result = event ? PyObject_CallOneArg(callback, event) : NULL;
        if (result) Py_DECREF(result);
        else handle_error(entry, &interrupt);
        Py_DECREF(callback);
    }
    Py_XDECREF(event);
    Py_DECREF(route);
    here->delivering = false;
    if (!interrupt.type) return 0;
    PyErr_Restore(interrupt.type, interrupt.value, interrupt.traceback);
    return -1;
}
