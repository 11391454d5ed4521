/* Finding the calling code's track: its asyncio task's, else its thread's. */
#include "engine.h"

typedef struct {
    PyObject_HEAD
    kp_track track;
} Track;

static PyObject *task_finder;
/* The finder's steps, as callables written in C, and its tracks by weak reference to their task. */
static PyObject *running_loop, *task_of_loop, *task_tracks;
static _Thread_local Here here;

static PyObject *track_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                           PyObject *Py_UNUSED(keywords)) {
    Track *self = (Track *)type->tp_alloc(type, 0);
    if (self) kprof_track_init(&self->track);
    return (PyObject *)self;
}

static void track_dealloc(Track *self) {
    if (here.track == &self->track) here.track = NULL;
    kprof_track_finish(kprof_thread(), &self->track);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject TrackType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kprof._native._engine.Track",
    .tp_basicsize = sizeof(Track),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = track_new,
    .tp_dealloc = (destructor)track_dealloc,
};

PyObject *set_task_finder(PyObject *Py_UNUSED(module), PyObject *finder) {
    Py_XSETREF(task_finder, Py_NewRef(finder));
    Py_RETURN_NONE;
}

static bool still_holds(const Here *known, const PyThreadState *state) {
    return known->track && known->context_version == state->context_ver &&
           known->state_id == state->id;
}

/* For native code, which may not hold the GIL, and so cannot ask the finder. */
static kp_track *known_task_track(void) {
    PyThreadState *state = PyGILState_GetThisThreadState();
    return state && still_holds(&here, state) ? here.track : NULL;
}

static Here *settle_on(kp_track *track, const PyThreadState *state) {
    bool in_task = track != kprof_thread_track(here.thread);
    kprof_thread_set_task(here.thread, in_task ? known_task_track : NULL);
    here.muted = kprof_thread_muted(here.thread);
    here.track = track;
    here.state_id = state->id;
    here.context_version = state->context_ver;
    return &here;
}

static Here *look_again(PyThreadState *state) {
    if (!(here.thread = kprof_thread())) return (Here *)PyErr_NoMemory();
    kp_track *track = kprof_thread_track(here.thread);
    if (task_finder && state->context) {
        PyObject *found = PyObject_CallNoArgs(task_finder);
        if (!found) return NULL;
        /* The finder keeps a task's track alive for as long as the task. */
        if (Py_IS_TYPE(found, &TrackType)) track = &((Track *)found)->track;
        Py_DECREF(found);
    }
    return settle_on(track, state);
}

PyObject *set_task_table(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *loop, *task, *tracks;
    if (!PyArg_ParseTuple(args, "OOO!", &loop, &task, &PyDict_Type, &tracks)) return NULL;
    Py_XSETREF(running_loop, Py_NewRef(loop));
    Py_XSETREF(task_of_loop, Py_NewRef(task));
    Py_XSETREF(task_tracks, Py_NewRef(tracks));
    Py_RETURN_NONE;
}

void recall_task(PyThreadState *state) {
    if (!task_tracks || !state->context || still_holds(&here, state)) return;
    PyObject *loop = PyObject_CallNoArgs(running_loop);
    PyObject *task = loop && loop != Py_None ? PyObject_CallOneArg(task_of_loop, loop) : NULL;
    PyObject *key = task && task != Py_None ? PyWeakref_NewRef(task, NULL) : NULL;
    PyObject *found = key ? PyDict_GetItemWithError(task_tracks, key) : NULL;
    if (found && Py_IS_TYPE(found, &TrackType) && (here.thread = kprof_thread()))
        settle_on(&((Track *)found)->track, state);
    Py_XDECREF(key);
    Py_XDECREF(task);
    Py_XDECREF(loop);
    PyErr_Clear();
}

/* Every step of a task enters the task's contextvars context, which bumps this version. So the
 * finder runs once a step, and not once an event. */
Here *find_here(void) {
    PyThreadState *state = PyThreadState_Get();
    Here *known = &here;
    return still_holds(known, state) ? known : look_again(state);
}
