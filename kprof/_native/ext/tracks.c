/* Finding the track of the calling code: its task's, or else its thread's. */
#include "engine.h"
#include "headroom.h"

/* A Python function that returns the running task's Track, or None. */
static Global task_finder;
_Thread_local Caller cached_caller KP_FAST_TLS;

static PyObject *track_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                           PyObject *Py_UNUSED(keywords)) {
    Track *self = (Track *)type->tp_alloc(type, 0);
    if (self) kprof_track_init(&self->track);
    return (PyObject *)self;
}

static void track_dealloc(Track *self) {
    if (cached_caller.track == &self->track) cached_caller.track = NULL;
    unindex_track(self);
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
    return global_set(&task_finder, finder) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Returns the cached track if it is still valid, and otherwise NULL. This is for native code, which
 * may not hold the GIL and so cannot call `task_finder`. */
static kp_track *cached_task_track(void) {
    PyThreadState *state = PyGILState_GetThisThreadState();
    return state && caller_is_valid(&cached_caller, state) ? cached_caller.track : NULL;
}

/* Caches the track of `task`, or for NULL the thread's own, as the calling code's. Returns
 * `cached_caller`, or NULL with an exception. */
static Caller *cache_track(Track *task, const PyThreadState *state) {
    kp_thread *thread = kprof_thread();
    if (!thread) return (Caller *)PyErr_NoMemory();
    index_running_track(task, state);
    kprof_thread_set_task(thread, task ? cached_task_track : NULL);
    cached_caller.thread = thread;
    cached_caller.muted = kprof_thread_muted(thread);
    cached_caller.track = task ? &task->track : kprof_thread_track(thread);
    cached_caller.state_id = state->id;
    cached_caller.context_version = state->context_ver;
    return &cached_caller;
}

Caller *refresh_caller(PyThreadState *state) {
    /* Every thread's version starts at 1. While it stays there, the thread has switched to no task
     * except through switch_track. */
    PyObject *finder = state->context_ver == 1 ? NULL : global_get(&task_finder);
    if (!finder) return cache_track(NULL, state);
    int *headroom = begin_headroom();
    PyObject *found = PyObject_CallNoArgs(finder);
    end_headroom(headroom);
    Py_DECREF(finder);
    if (!found) return NULL;
    Caller *caller = cache_track(Py_IS_TYPE(found, &TrackType) ? (Track *)found : NULL, state);
    Py_DECREF(found); /* the finder keeps a task's track alive for as long as the task */
    return caller;
}

PyObject *switch_track(PyObject *Py_UNUSED(module), PyObject *track) {
    PyThreadState *state = PyThreadState_Get();
    if (Py_IS_TYPE(track, &TrackType))
        return cache_track((Track *)track, state) ? Py_NewRef(Py_None) : NULL;
    index_running_track(NULL, state);
    cached_caller.track = NULL;
    Py_RETURN_NONE;
}
