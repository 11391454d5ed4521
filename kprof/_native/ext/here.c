/* Finding the calling code's track: its asyncio task's, else its thread's. */
#include "engine.h"

typedef struct {
    PyObject_HEAD
    kp_track track;
} Track;

static PyObject *task_finder;
/* The finder's steps, as callables written in C, and its tracks by weak reference to their task. */
static PyObject *running_loop, *task_of_loop, *task_tracks;
_Thread_local Here last_here KP_FAST_TLS;

static PyObject *track_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                           PyObject *Py_UNUSED(keywords)) {
    Track *self = (Track *)type->tp_alloc(type, 0);
    if (self) kprof_track_init(&self->track);
    return (PyObject *)self;
}

static void track_dealloc(Track *self) {
    if (last_here.track == &self->track) last_here.track = NULL;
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

/* For native code, which may not hold the GIL, and so cannot ask the finder. */
static kp_track *known_task_track(void) {
    PyThreadState *state = PyGILState_GetThisThreadState();
    return state && still_holds(&last_here, state) ? last_here.track : NULL;
}

static Here *settle_on(kp_track *track, const PyThreadState *state) {
    bool in_task = track != kprof_thread_track(last_here.thread);
    kprof_thread_set_task(last_here.thread, in_task ? known_task_track : NULL);
    last_here.muted = kprof_thread_muted(last_here.thread);
    last_here.track = track;
    last_here.state_id = state->id;
    last_here.context_version = state->context_ver;
    return &last_here;
}

Here *look_again(PyThreadState *state) {
    if (!(last_here.thread = kprof_thread())) return (Here *)PyErr_NoMemory();
    kp_track *track = kprof_thread_track(last_here.thread);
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
    if (!task_tracks || !state->context || still_holds(&last_here, state)) return;
    PyObject *loop = PyObject_CallNoArgs(running_loop);
    PyObject *task = loop && loop != Py_None ? PyObject_CallOneArg(task_of_loop, loop) : NULL;
    PyObject *key = task && task != Py_None ? PyWeakref_NewRef(task, NULL) : NULL;
    PyObject *found = key ? PyDict_GetItemWithError(task_tracks, key) : NULL;
    if (found && Py_IS_TYPE(found, &TrackType) && (last_here.thread = kprof_thread()))
        settle_on(&((Track *)found)->track, state);
    Py_XDECREF(key);
    Py_XDECREF(task);
    Py_XDECREF(loop);
    PyErr_Clear();
}
