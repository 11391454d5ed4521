/* The Python module's functions for the sampler. kprof/core/pyengine/stubs.py describes each. */
#include "sampler_module.h"

#if KP_CAN_SAMPLE_PYTHON

#include <sys/syscall.h>

/* These wait for the sampler's thread, and release the GIL to do so. That thread can be waiting for
 * the dynamic loader's lock, whose holder may need the GIL, as threadpoolctl's callback does. */

static void without_gil(void (*function)(void)) {
    Py_BEGIN_ALLOW_THREADS
    function();
    Py_END_ALLOW_THREADS
}

static PyObject *start_sampler(PyObject *Py_UNUSED(module), PyObject *args) {
    int sink;
    unsigned rate;
    if (!PyArg_ParseTuple(args, "iI", &sink, &rate)) return NULL;
    if (sink < 0 || sink >= KP_MAX_SINKS) return PyErr_Format(PyExc_ValueError, "no such sink");
    static bool has_interpreter;
    lock_setup();
    if (!has_interpreter) kprof_sampler_set_interpreter(&python_interpreter);
    has_interpreter = true;
    unlock_setup();
    const char *problem;
    Py_BEGIN_ALLOW_THREADS
    problem = kprof_sampler_start(sink, rate);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("z", problem);
}

static PyObject *stop_sampler(PyObject *Py_UNUSED(module), PyObject *args) {
    int sink;
    if (!PyArg_ParseTuple(args, "i", &sink)) return NULL;
    if (sink < 0 || sink >= KP_MAX_SINKS) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    kprof_sampler_stop(sink);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *suspend_sampler(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    without_gil(kprof_sampler_suspend);
    Py_RETURN_NONE;
}

static PyObject *resume_sampler(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    without_gil(kprof_sampler_resume);
    Py_RETURN_NONE;
}

/* Whether Python code is running below the frame that called `os.fork()`, during that call. */
static bool is_inside_fork(PyFrameObject *forking_frame, int fork_instruction) {
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    if (frame == forking_frame) Py_CLEAR(frame);
    while (frame && frame != forking_frame) Py_SETREF(frame, PyFrame_GetBack(frame));
    bool is_inside = frame && PyFrame_GetLasti(frame) == fork_instruction;
    Py_XDECREF(frame);
    return is_inside;
}

/* A pending call. `fork` is a tuple of the forking frame and the index of its instruction. */
static int resume_if_fork_returned(void *fork) {
    PyFrameObject *frame = (PyFrameObject *)PyTuple_GET_ITEM(fork, 0);
    int instruction = (int)PyLong_AsLong(PyTuple_GET_ITEM(fork, 1));
    if (is_inside_fork(frame, instruction) && Py_AddPendingCall(resume_if_fork_returned, fork) == 0)
        return 0;
    Py_DECREF(fork);
    without_gil(kprof_sampler_resume);
    return 0;
}

/* `os.fork()` warns if the process has several threads, and some versions count them after the
 * fork's callbacks have run. So the sampler's thread restarts only once the call has returned. */
static PyObject *resume_sampler_after_fork(PyObject *Py_UNUSED(module),
                                           PyObject *Py_UNUSED(unused)) {
    PyFrameObject *frame = PyEval_GetFrame();
    /* Only the main thread runs pending calls. If another one forks, Python warns in any case. */
    if (!kprof_sampler_is_on() || !frame || syscall(SYS_gettid) != getpid()) {
        without_gil(kprof_sampler_resume);
        Py_RETURN_NONE;
    }
    PyObject *fork = Py_BuildValue("Oi", frame, PyFrame_GetLasti(frame));
    if (!fork || Py_AddPendingCall(resume_if_fork_returned, fork) != 0) {
        Py_XDECREF(fork);
        PyErr_Clear();
        without_gil(kprof_sampler_resume);
    }
    /* From Python 3.13, a process that was forked from a thread other than the main one notices a
     * pending call only when it takes the GIL. With no GIL to take, it has to be told. */
#ifdef Py_GIL_DISABLED
    enum { CALLS_TO_DO = 1 << 2 }; /* _PY_CALLS_TO_DO_BIT, in CPython's pycore_ceval.h */
    __atomic_fetch_or(&PyThreadState_Get()->eval_breaker, CALLS_TO_DO, __ATOMIC_SEQ_CST);
#else
    PyEval_RestoreThread(PyEval_SaveThread());
#endif
    Py_RETURN_NONE;
}

static PyObject *set_unsampled_thread(PyObject *Py_UNUSED(module), PyObject *args) {
    int id;
    if (!PyArg_ParseTuple(args, "i", &id)) return NULL;
    kprof_sampler_ignore_thread(id);
    Py_RETURN_NONE;
}

static PyObject *set_own_files(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *prefix;
    int is_own;
    if (!PyArg_ParseTuple(args, "yp", &prefix, &is_own)) return NULL;
    lock_setup();
    bool added = add_file_rule(prefix, is_own);
    unlock_setup();
    return PyBool_FromLong(added);
}

static PyObject *add_compiled_object(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *object, *entries;
    Py_ssize_t object_size, entries_size;
    unsigned long long address, size;
    if (!PyArg_ParseTuple(args, "y#KKy#", &object, &object_size, &address, &size, &entries,
                          &entries_size))
        return NULL;
    return PyBool_FromLong(kprof_sampler_add_object(
        (kp_text){object, (size_t)object_size}, (uintptr_t)address, (size_t)size,
        (const kp_unwind_entry *)entries, (size_t)entries_size / sizeof(kp_unwind_entry)));
}

static PyObject *save_source(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path, *text;
    Py_ssize_t path_size, text_size;
    if (!PyArg_ParseTuple(args, "y#y#", &path, &path_size, &text, &text_size)) return NULL;
    kp_thread *thread = kprof_thread();
    if (!thread) return PyErr_NoMemory();
    kprof_sampler_save_source(thread, (kp_text){path, (size_t)path_size},
                              (kp_text){text, (size_t)text_size});
    Py_RETURN_NONE;
}

PyMethodDef sampler_functions[] = {
    {"start_sampler", start_sampler, METH_VARARGS, NULL},
    {"stop_sampler", stop_sampler, METH_VARARGS, NULL},
    {"suspend_sampler", suspend_sampler, METH_NOARGS, NULL},
    {"resume_sampler", resume_sampler, METH_NOARGS, NULL},
    {"resume_sampler_after_fork", resume_sampler_after_fork, METH_NOARGS, NULL},
    {"set_own_files", set_own_files, METH_VARARGS, NULL},
    {"set_unsampled_thread", set_unsampled_thread, METH_VARARGS, NULL},
    {"add_compiled_object", add_compiled_object, METH_VARARGS, NULL},
    {"save_source", save_source, METH_VARARGS, NULL},
    {0},
};

#else

PyMethodDef sampler_functions[] = {{0}};

#endif
