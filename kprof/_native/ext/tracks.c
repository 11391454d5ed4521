/* Finding the track of the calling code: its asyncio task's, or else its thread's. */
#include "engine.h"

/* `engine.Track`: the track of an asyncio task. */
typedef struct {
    PyObject_HEAD
    kp_track track;
} Track;

/* A Python function that returns the running task's Track, or None. */
static PyObject *task_finder;
/* What refresh_task_track uses to do the same without running Python code: two callables that are
 * written in C, and the dictionary {weak reference to a task: its Track}. */
static PyObject *running_loop, *task_of_loop, *task_tracks;
_Thread_local Caller cached_caller KP_FAST_TLS;

static PyObject *track_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                           PyObject *Py_UNUSED(keywords)) {
    Track *self = (Track *)type->tp_alloc(type, 0);
    if (self) kprof_track_init(&self->track);
    return (PyObject *)self;
}

static void track_dealloc(Track *self) {
    if (cached_caller.track == &self->track) cached_caller.track = NULL;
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

/* Returns the cached track if it is still valid, and otherwise NULL. This is for native code, which
 * may not hold the GIL and so cannot call `task_finder`. */
static kp_track *cached_task_track(void) {
    PyThreadState *state = PyGILState_GetThisThreadState();
    return state && caller_is_valid(&cached_caller, state) ? cached_caller.track : NULL;
}

/* Caches `track` as the calling code's, and tells libkprof whether it is a task's. */
static Caller *cache_track(kp_track *track, const PyThreadState *state) {
    bool in_task = track != kprof_thread_track(cached_caller.thread);
    kprof_thread_set_task(cached_caller.thread, in_task ? cached_task_track : NULL);
    cached_caller.muted = kprof_thread_muted(cached_caller.thread);
    cached_caller.track = track;
    cached_caller.state_id = state->id;
    cached_caller.context_version = state->context_ver;
    return &cached_caller;
}

Caller *refresh_caller(PyThreadState *state) {
    cached_caller.thread = kprof_thread();
    if (!cached_caller.thread) return (Caller *)PyErr_NoMemory();
    kp_track *track = kprof_thread_track(cached_caller.thread);
    /* A thread that has no contextvars context cannot be running a task. */
    if (task_finder && state->context) {
        PyObject *task_track = PyObject_CallNoArgs(task_finder);
        if (!task_track) return NULL;
        /* The finder keeps a task's track alive for as long as the task. */
        if (Py_IS_TYPE(task_track, &TrackType)) track = &((Track *)task_track)->track;
        Py_DECREF(task_track);
    }
    return cache_track(track, state);
}

PyObject *set_task_table(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *loop, *task, *tracks;
    if (!PyArg_ParseTuple(args, "OOO!", &loop, &task, &PyDict_Type, &tracks)) return NULL;
    Py_XSETREF(running_loop, Py_NewRef(loop));
    Py_XSETREF(task_of_loop, Py_NewRef(task));
    Py_XSETREF(task_tracks, Py_NewRef(tracks));
    Py_RETURN_NONE;
}

void refresh_task_track(PyThreadState *state) {
    if (!task_tracks || !state->context || caller_is_valid(&cached_caller, state)) return;
    PyObject *loop = PyObject_CallNoArgs(running_loop);
    PyObject *task = loop && loop != Py_None ? PyObject_CallOneArg(task_of_loop, loop) : NULL;
    PyObject *key = task && task != Py_None ? PyWeakref_NewRef(task, NULL) : NULL;
    PyObject *task_track = key ? PyDict_GetItemWithError(task_tracks, key) : NULL;
    if (task_track && Py_IS_TYPE(task_track, &TrackType)) {
        cached_caller.thread = kprof_thread();
        if (cached_caller.thread) cache_track(&((Track *)task_track)->track, state);
    }
    Py_XDECREF(key);
    Py_XDECREF(task);
    Py_XDECREF(loop);
    PyErr_Clear();
}
