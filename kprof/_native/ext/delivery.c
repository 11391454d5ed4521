/* Building event objects, and calling Python listeners with them. */
#include "engine.h"
#include "headroom.h"

/* The order of EVENT_ATTRIBUTES in kprof/tracefile/layout.py. */
enum { TIME_NS, PID, TRACK_ID, NAME, DEV_ID, EVENT_ID, SECTION_ID, ATTRIBUTE_COUNT };

enum { EDGE_KIND = 0 }; /* the kind in the key of the route for edges; no record has it */

static PyObject *attribute_names[ATTRIBUTE_COUNT];
/* The listeners for each type of event, as `Routes` in kprof/core/pyengine/delivery.py describes:
 * {kind * 256 + category: (event class, indexes of its attributes, ([since, callback], ...))} */
static Global routes;
static Global on_error;             /* called with a listener's entry and its exception */
static Global native_event_builder; /* `_native_event` in kprof/core/detailed_events.py */

int deliver_init(void) {
    static const char *names[] = {"time_ns", "pid",      "track_id",  "name",
                                  "dev_id",  "event_id", "section_id"};
    for (int i = 0; i < ATTRIBUTE_COUNT; i++)
        if (!(attribute_names[i] = PyUnicode_InternFromString(names[i]))) return -1;
    return 0;
}

PyObject *set_native_event_builder(PyObject *Py_UNUSED(module), PyObject *builder) {
    return global_set(&native_event_builder, builder) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Returns a new reference to the route for a type of event, or NULL if it has no listener. */
static PyObject *route_of(uint8_t kind, uint8_t category) {
    PyObject *key = PyLong_FromLong(kind * 256 + category);
    PyObject *table = global_acquire(&routes);
    PyObject *route = key && table ? dict_item(table, key) : NULL;
    global_release(table);
    Py_XDECREF(key);
    return route;
}

static bool has_route(uint8_t kind, uint8_t category) {
    PyObject *route = route_of(kind, category);
    bool exists = route != NULL;
    Py_XDECREF(route);
    return exists;
}

/* The caller holds the registry's lock, so two threads never run this at once. */
PyObject *set_routes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *table, *handler;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &table, &handler)) return NULL;
    PyObject *old = global_get(&routes);
    if (global_set(&on_error, handler) < 0 || global_set(&routes, table) < 0) {
        Py_XDECREF(old);
        return NULL;
    }
    kprof_state.blocks_wanted =
        has_route(KP_ALLOCATE, KP_MEMORY) || has_route(KP_DEALLOCATE, KP_MEMORY);
    kprof_state.edges_wanted = has_route(EDGE_KIND, 0);
    if (PyDict_GET_SIZE(table)) atomic_fetch_or(&kprof_state.watchers, KP_WATCH_LISTENERS);
    else atomic_fetch_and(&kprof_state.watchers, ~(uint32_t)KP_WATCH_LISTENERS);
    Py_XDECREF(old); /* last: freeing a listener can run any code */
    Py_RETURN_NONE;
}

/* Builds an event from `numbers`, which is indexed by attribute, and `name`. It sets the object's
 * slots directly, which is several times faster than the frozen class's __init__. */
static PyObject *build_event(PyObject *route, const uint64_t *numbers, PyObject *name) {
    /* `name` may be a callable that builds the event; see detailed_events.c. */
    if (KP_UNLIKELY(name != Py_None && !PyUnicode_Check(name)))
        return PyObject_CallFunction(name, "KKK", (unsigned long long)numbers[TIME_NS],
                                     (unsigned long long)numbers[PID],
                                     (unsigned long long)numbers[TRACK_ID]);
    PyTypeObject *type = (PyTypeObject *)PyTuple_GET_ITEM(route, 0);
    PyObject *attributes = PyTuple_GET_ITEM(route, 1);
    PyObject *event = type->tp_alloc(type, 0);
    for (Py_ssize_t i = 0; event && i < PyBytes_GET_SIZE(attributes); i++) {
        int attribute = PyBytes_AS_STRING(attributes)[i];
        PyObject *value =
            attribute == NAME ? Py_NewRef(name) : PyLong_FromUnsignedLongLong(numbers[attribute]);
        if (!value || PyObject_GenericSetAttr(event, attribute_names[attribute], value) < 0)
            Py_CLEAR(event);
        Py_XDECREF(value);
    }
    return event;
}

/* Decodes a native program's text, which need not be UTF-8, as the trace reader does. */
static PyObject *decode(kp_text text) {
    PyObject *string = PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.size, "surrogatepass");
    if (string) return string;
    PyErr_Clear();
    return PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.size, "backslashreplace");
}

/* Whether this is a native event with more attributes than `build_event` can set. */
static bool is_detailed(const kp_event *data) {
    return !data->name &&
           (data->category == KP_MEMORY || data->category == KP_METADATA_ITEM || data->src_label);
}

/* Builds a native allocation, deallocation, copy, DualView or metadata event, in Python. */
static PyObject *build_detailed(PyObject *route, const kp_event *data, PyObject *name) {
    const kp_label *src = data->src_label ? kprof_label_get(data->src_label) : NULL;
    PyObject *source = src ? Py_BuildValue("NNK", decode(src->file), decode(src->name),
                                           (unsigned long long)data->src_address)
                           : Py_NewRef(Py_None);
    PyObject *builder = global_get(&native_event_builder);
    PyObject *event = PyObject_CallFunction(
        builder, "ONOKKNILII", PyTuple_GET_ITEM(route, 0),
        decode(kprof_label_get(data->label)->file), name, (unsigned long long)data->event_id,
        (unsigned long long)data->size, source, data->flags, (long long)data->time_ns,
        kprof_state.pid, data->track);
    Py_XDECREF(builder);
    return event;
}

/* Builds the `SpanEdge` of a begin or an end. `name` is as for `build_event`. */
static PyObject *build_edge(PyObject *route, const kp_event *data, PyObject *name,
                            uint32_t dev_id) {
    if (is_detailed(data)) { /* a native copy */
        const kp_label *label = kprof_label_get(data->copy_label);
        dev_id = label->dev_id;
        name = decode(label->name);
    } else if (name == Py_None || PyUnicode_Check(name)) {
        name = name == Py_None ? PyUnicode_New(0, 0) : Py_NewRef(name);
    } else {
        name = PyObject_GetAttrString(name, "span_name");
    }
    return PyObject_CallFunction(PyTuple_GET_ITEM(route, 0), "iiiNIKLIIII", data->kind,
                                 data->category, data->flags, name, dev_id,
                                 (unsigned long long)data->event_id, (long long)data->time_ns,
                                 kprof_state.pid, data->track, data->thread, data->launch);
}

/* Passes the current exception to `on_error`, which reports a listener's own error and re-raises an
 * interrupt. The first interrupt is saved in `interrupt`. */
static void handle_error(PyObject *entry, SavedError *interrupt) {
    SavedError error;
    PyErr_Fetch(&error.type, &error.value, &error.traceback);
    PyErr_NormalizeException(&error.type, &error.value, &error.traceback);
    if (error.traceback) PyException_SetTraceback(error.value, error.traceback);
    PyObject *handler = global_get(&on_error);
    PyObject *result = PyObject_CallFunctionObjArgs(handler, entry, error.value, NULL);
    Py_XDECREF(handler);
    Py_XDECREF(error.type);
    Py_XDECREF(error.value);
    Py_XDECREF(error.traceback);
    if (result) Py_DECREF(result);
    else if (interrupt->type || PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
    else PyErr_Fetch(&interrupt->type, &interrupt->value, &interrupt->traceback);
}

/* Returns a new reference to an event's name. For a native event, it also sets `*dev_id`. */
static PyObject *name_of(const kp_event *event, uint64_t *dev_id) {
    if (event->name) return Py_NewRef(event->name);
    if (event->kind == KP_END) return Py_NewRef(Py_None);
    const kp_label *label = kprof_label_get(event->label);
    *dev_id = label->dev_id;
    return decode(label->name);
}

/* Calls each listener with `after < since <= upto` that wants this event or, with `as_edge`, its
 * edge. The object is built only if there is such a listener. */
static inline __attribute__((always_inline)) void call_route(const kp_event *data, bool as_edge,
                                                             SavedError *interrupt) {
    PyObject *route = as_edge ? route_of(EDGE_KIND, 0) : route_of(data->kind, data->category);
    uint64_t numbers[ATTRIBUTE_COUNT] = {
        [TIME_NS] = (uint64_t)data->time_ns, [PID] = kprof_state.pid,
        [TRACK_ID] = data->track,            [DEV_ID] = data->dev_id,
        [EVENT_ID] = data->event_id,         [SECTION_ID] = data->event_id,
    };
    PyObject *name = route ? name_of(data, &numbers[DEV_ID]) : NULL;
    PyObject *event = NULL;
    if (!name) PyErr_Clear(); /* there is no route, or memory ran out: skip the event */
    for (Py_ssize_t i = 0; name && i < PyTuple_GET_SIZE(PyTuple_GET_ITEM(route, 2)); i++) {
        PyObject *entry = PyTuple_GET_ITEM(PyTuple_GET_ITEM(route, 2), i);
        unsigned long since = list_number(entry, 0); /* the only item that ever changes */
        if (since <= data->after || since > data->upto) continue;
        PyObject *callback = Py_NewRef(PyList_GET_ITEM(entry, 1));
        if (!event)
            event = as_edge             ? build_edge(route, data, name, (uint32_t)numbers[DEV_ID])
                    : is_detailed(data) ? build_detailed(route, data, name)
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

static void call_listeners(const kp_event *data, SavedError *interrupt) {
    call_route(data, false, interrupt);
    if (KP_UNLIKELY(kprof_state.edges_wanted) &&
        (data->kind == KP_BEGIN || data->kind == KP_END || data->kind == KP_SECTION_START ||
         data->kind == KP_SECTION_STOP))
        call_route(data, true, interrupt);
}

/* One thread at a time drains the queue, which keeps the events in order. While it does, this is
 * the process id, and otherwise 0. It is not a flag, so that a forked child does not wait for a
 * thread that exists only in its parent. */
static _Atomic uint32_t draining_pid;
static _Thread_local bool this_thread_draining;
static ATOMIC_WITHOUT_GIL uint64_t drained_count; /* lets other threads see its progress */

static inline bool is_draining(void) { return draining_pid == kprof_state.pid; }

/* Makes this the thread that drains the queue, and returns true, unless another thread is. */
static bool start_draining(void) {
    return atomic_exchange(&draining_pid, kprof_state.pid) != kprof_state.pid;
}

/* Delivers the queued events and returns true, unless another thread is doing so. Other threads can
 * fill the queue faster than listeners empty it, so this stops after the events that are queued now
 * and a limited number of later ones. */
static bool drain(SavedError *interrupt) {
    enum { MAX_LATER_EVENTS = 1024 };
    if (!start_draining()) return false;
    uint32_t remaining = kprof_state.queued + MAX_LATER_EVENTS;
    this_thread_draining = true;
    do {
        for (kp_event event; remaining && kprof_dequeue(&event); remaining--) {
            drained_count++;
            call_listeners(&event, interrupt);
            Py_XDECREF((PyObject *)event.name);
        }
        draining_pid = 0;
        /* Another thread may have queued an event just before that, and left it to this one. */
    } while (remaining && kprof_state.queued && start_draining());
    this_thread_draining = false;
    return true;
}

static void sleep_one_millisecond(void) {
    Py_BEGIN_ALLOW_THREADS
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    Py_END_ALLOW_THREADS
}

/* Waits while another thread is draining a long queue. Queuing an event is faster than delivering
 * it, so threads that never waited would fill the queue. This gives up while that thread makes no
 * progress, since its listener may be waiting for a lock that the caller holds. */
static void wait_for_short_queue(void) {
    enum { MAX_LENGTH = 4096, MAX_IDLE_MS = 100 };
    static ATOMIC_WITHOUT_GIL uint64_t stalled_count; /* `drained_count` at the last give-up */
    for (int idle_ms = 0; kprof_state.queued > MAX_LENGTH && is_draining();) {
        uint64_t count = drained_count;
        if (idle_ms == MAX_IDLE_MS) stalled_count = count;
        if (count == stalled_count) return;
        sleep_one_millisecond();
        idle_ms = drained_count == count ? idle_ms + 1 : 0;
    }
}

/* Delivers an event after those that are queued. If another thread is draining the queue, the event
 * joins them. */
static void deliver_after_queued(const kp_event *event, SavedError *interrupt) {
    wait_for_short_queue();
    if (drain(interrupt)) {
        call_listeners(event, interrupt);
        return;
    }
    Py_INCREF((PyObject *)event->name); /* first, since the other thread may release it at once */
    if (kprof_enqueue(event)) {
        if (!is_draining()) drain(interrupt); /* that thread has finished in the meantime */
        return;
    }
    Py_DECREF((PyObject *)event->name);
    call_listeners(event, interrupt);
}

PyObject *is_delivering_queued(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(this_thread_draining);
}

/* Unmutes the thread, and raises the saved interrupt, if any. Returns -1 if it did. */
static int finish_delivery(Caller *caller, SavedError *interrupt) {
    *caller->muted = false;
    if (!interrupt->type) return 0;
    PyErr_Restore(interrupt->type, interrupt->value, interrupt->traceback);
    return -1;
}

int deliver(Caller *caller, const kp_record *record, uint8_t category, PyObject *name,
            uint32_t dev_id) {
    kp_event event = kp_event_of(record, caller->track, category);
    event.name = name;
    event.dev_id = dev_id;
    if (KP_UNLIKELY(kprof_state.edges_wanted))
        event.thread = kprof_thread_track(caller->thread)->id;
    SavedError interrupt = {0};
    *caller->muted = true;
    int *headroom = begin_headroom();
    /* The length is read first: if another thread has just taken this thread's previous event from
     * the queue, it is then seen to be draining until it has delivered that event. */
    if (KP_UNLIKELY(kprof_state.queued || is_draining())) deliver_after_queued(&event, &interrupt);
    else call_listeners(&event, &interrupt);
    end_headroom(headroom);
    return finish_delivery(caller, &interrupt);
}

PyObject *flush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Caller *caller = current_caller();
    if (!caller) return NULL;
    if (*caller->muted) return PyLong_FromLong(0);
    SavedError interrupt = {0};
    *caller->muted = true;
    /* Wait for another thread to finish draining, but for only about 2 s: it may be waiting for a
     * lock that the caller holds. */
    for (int tries = 0; !drain(&interrupt) && tries < 2000; tries++) sleep_one_millisecond();
    if (finish_delivery(caller, &interrupt) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(kprof_take_missed());
}

PyObject *set_muted(PyObject *Py_UNUSED(module), PyObject *muted) {
    Caller *caller = current_caller();
    if (!caller) return NULL;
    bool was_muted = *caller->muted;
    *caller->muted = muted == Py_True;
    return PyBool_FromLong(was_muted);
}
