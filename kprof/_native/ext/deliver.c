/* Building event objects, and handing them to Python listeners. */
#include "engine.h"

/* The order of EVENT_ATTRIBUTES in kprof/tracefile/layout.py. */
enum { TIME_NS, PID, TRACK_ID, NAME, DEV_ID, EVENT_ID, SECTION_ID, ATTRIBUTE_COUNT };

static PyObject *attribute_names[ATTRIBUTE_COUNT];
/* {kind * 256 + category: (event class, its attributes' indexes, ([since, callback], ...))} */
static PyObject *routes;
static PyObject *on_error, *block_builder;

int deliver_init(void) {
    static const char *names[] = {"time_ns", "pid",      "track_id",  "name",
                                  "dev_id",  "event_id", "section_id"};
    for (int i = 0; i < ATTRIBUTE_COUNT; i++)
        if (!(attribute_names[i] = PyUnicode_InternFromString(names[i]))) return -1;
    return 0;
}

PyObject *set_block_builder(PyObject *Py_UNUSED(module), PyObject *builder) {
    Py_XSETREF(block_builder, Py_NewRef(builder));
    Py_RETURN_NONE;
}

static PyObject *route_of(uint8_t kind, uint8_t category) {
    PyObject *key = PyLong_FromLong(kind * 256 + category);
    PyObject *route = key ? PyDict_GetItem(routes, key) : NULL;
    Py_XDECREF(key);
    return route;
}

PyObject *set_routes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *table, *handler;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &table, &handler)) return NULL;
    Py_XSETREF(on_error, Py_NewRef(handler));
    PyObject *old = routes;
    routes = Py_NewRef(table);
    kprof_state.blocks_wanted =
        route_of(KP_ALLOCATE, KP_MEMORY) || route_of(KP_DEALLOCATE, KP_MEMORY);
    if (PyDict_GET_SIZE(table)) atomic_fetch_or(&kprof_state.watchers, KP_WATCH_LISTENERS);
    else atomic_fetch_and(&kprof_state.watchers, ~(uint32_t)KP_WATCH_LISTENERS);
    Py_XDECREF(old); /* last: freeing a listener can run any code */
    Py_RETURN_NONE;
}

/* Sets the slots directly, which is several times cheaper than the frozen class's __init__. */
static PyObject *build_event(PyObject *route, const uint64_t *numbers, PyObject *name) {
    if (KP_UNLIKELY(name != Py_None && !PyUnicode_Check(name))) /* a builder: see details.c */
        return PyObject_CallFunction(name, "KKK", (unsigned long long)numbers[TIME_NS],
                                     (unsigned long long)numbers[PID],
                                     (unsigned long long)numbers[TRACK_ID]);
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

/* A native program's text need not be UTF-8. This spells it as the trace's reader does. */
static PyObject *decode(kp_text text) {
    PyObject *string = PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.size, "surrogatepass");
    if (string) return string;
    PyErr_Clear();
    return PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.size, "backslashreplace");
}

/* Whether native code has told more than `build_event` knows of. */
static bool is_detailed(const kp_event *told) {
    return !told->name && (told->category == KP_MEMORY || told->category == KP_FACT || told->src_label);
}

/* The builder is `_native_event` in kprof/core/details.py. */
static PyObject *build_detailed(PyObject *route, const kp_event *told, PyObject *name) {
    const kp_label *src = told->src_label ? kprof_label_get(told->src_label) : NULL;
    PyObject *source = src ? Py_BuildValue("NNK", decode(src->file), decode(src->name),
                                           (unsigned long long)told->src_address)
                           : Py_NewRef(Py_None);
    return PyObject_CallFunction(block_builder, "ONOKKNILII", PyTuple_GET_ITEM(route, 0),
                                 decode(kprof_label_get(told->label)->file), name,
                                 (unsigned long long)told->event_id, (unsigned long long)told->size,
                                 source, told->flags, (long long)told->time_ns, kprof_state.pid,
                                 told->track);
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

static PyObject *name_of(const kp_event *event, uint64_t *dev_id) {
    if (event->name) return Py_NewRef(event->name);
    if (event->kind == KP_END) return Py_NewRef(Py_None);
    const kp_label *label = kprof_label_get(event->label);
    *dev_id = label->dev_id;
    return decode(label->name);
}

static void call_listeners(const kp_event *told, Pending *interrupt) {
    PyObject *route = Py_XNewRef(route_of(told->kind, told->category));
    uint64_t numbers[ATTRIBUTE_COUNT] = {
        [TIME_NS] = (uint64_t)told->time_ns, [PID] = kprof_state.pid,
        [TRACK_ID] = told->track,            [DEV_ID] = told->dev_id,
        [EVENT_ID] = told->event_id,         [SECTION_ID] = told->event_id,
    };
    PyObject *name = route ? name_of(told, &numbers[DEV_ID]) : NULL, *event = NULL;
    if (!name) PyErr_Clear(); /* out of memory, or no route: either way, nobody is told */
    for (Py_ssize_t i = 0; name && i < PyTuple_GET_SIZE(PyTuple_GET_ITEM(route, 2)); i++) {
        PyObject *entry = PyTuple_GET_ITEM(PyTuple_GET_ITEM(route, 2), i);
        unsigned long since = PyLong_AsUnsignedLong(PyList_GET_ITEM(entry, 0));
        if (since <= told->after || since > told->upto) continue;
        PyObject *callback = Py_NewRef(PyList_GET_ITEM(entry, 1));
        if (!event)
            event = is_detailed(told) ? build_detailed(route, told, name)
                                      : build_event(route, numbers, name);
        PyObject *result = event ? PyObject_CallOneArg(callback, event) : NULL;
        if (result) Py_DECREF(result);
        else handle_error(entry, interrupt);
        Py_DECREF(callback);
    }
    Py_XDECREF(event);
    Py_XDECREF(name);
    Py_XDECREF(route);
}

/* One thread at a time empties the queue, which keeps it in order. This is its process's id, so
 * that a forked child does not wait for a thread that it lacks. */
static uint32_t draining;
static _Thread_local bool draining_here;

/* Other threads can fill the queue faster than listeners empty it, and must not hold this one for
 * ever. It delivers what waits now, and only a little of what comes meanwhile. */
static void drain(Pending *interrupt) {
    enum { LATECOMERS = 1024 };
    draining = kprof_state.pid;
    draining_here = true;
    kp_event event;
    for (uint32_t left = kprof_state.queued + LATECOMERS; left && kprof_dequeue(&event); left--) {
        call_listeners(&event, interrupt);
        Py_XDECREF((PyObject *)event.name);
    }
    draining_here = false;
    draining = 0;
}

PyObject *delivering_late(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(draining_here);
}

static int finish(Here *here, Pending *interrupt) {
    *here->muted = false;
    if (!interrupt->type) return 0;
    PyErr_Restore(interrupt->type, interrupt->value, interrupt->traceback);
    return -1;
}

int deliver(Here *here, const kp_record *record, uint8_t category, PyObject *name,
            uint32_t dev_id) {
    kp_event event = kp_event_of(record, here->track, category);
    event.name = name;
    event.dev_id = dev_id;
    bool busy = draining == kprof_state.pid;
    if (KP_UNLIKELY(busy) && kprof_enqueue(&event)) { /* it must not overtake those that wait */
        Py_INCREF(name);
        return 0;
    }
    Pending interrupt = {0};
    *here->muted = true;
    if (KP_UNLIKELY(kprof_state.queued) && !busy) drain(&interrupt);
    call_listeners(&event, &interrupt);
    return finish(here, &interrupt);
}

PyObject *flush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Here *here = find_here();
    if (!here) return NULL;
    if (*here->muted) return PyLong_FromLong(0);
    /* Not for ever: the thread that is draining may be waiting for a lock of the caller's. */
    for (int tries = 0; draining == kprof_state.pid && tries < 2000; tries++) {
        Py_BEGIN_ALLOW_THREADS
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        Py_END_ALLOW_THREADS
    }
    Pending interrupt = {0};
    *here->muted = true;
    if (kprof_state.queued && draining != kprof_state.pid) drain(&interrupt);
    return finish(here, &interrupt) < 0 ? NULL : PyLong_FromUnsignedLongLong(kprof_take_missed());
}

PyObject *set_muted(PyObject *Py_UNUSED(module), PyObject *muted) {
    Here *here = find_here();
    if (!here) return NULL;
    bool before = *here->muted;
    *here->muted = muted == Py_True;
    return PyBool_FromLong(before);
}
