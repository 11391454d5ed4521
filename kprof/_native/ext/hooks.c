/* Timing calls that have no annotation: hooked methods, and NumPy ufuncs. */
#include "calls.h"
#include "headroom.h"

/* Makes a call, inside `span` unless that is None. It records no span if an annotation is timing
 * the span's callable already, or if numba's compiler made the call. */
static PyObject *auto_timed_call(PyObject *span, vectorcallfunc call, PyObject *callable,
                                 PyObject *const *args, size_t count, PyObject *names) {
    if (!PyObject_TypeCheck(span, &SpanType)) return call(callable, args, count, names);
    Caller *caller = current_caller();
    if (!caller) return NULL;
    if (caller->track->depth) {
        const kp_frame *top = &caller->track->frames[caller->track->depth - 1];
        uintptr_t callable_id = ((Span *)span)->callable_id;
        if ((top->callable_id == callable_id && callable_id) || top->category == KP_COMPILE)
            return call(callable, args, count, names);
    }
    return timed_call(caller, (Span *)span, KP_BEGIN_HOOK, call, callable, args, count, names);
}

static PyObject *hook_call(PyObject *object, PyObject *const *args, size_t count, PyObject *names) {
    Wrapper *self = (Wrapper *)object;
    if (!kp_watchers() || !PyVectorcall_NARGS(count))
        return PyObject_Vectorcall(self->target, args, count, names);
    PyObject *span = lookup_by_address(self->spans, args[0]);
    if (!span && !PyErr_Occurred()) {
        int *headroom = begin_headroom();
        span = PyObject_Vectorcall(self->helper, args, count, NULL);
        end_headroom(headroom);
    }
    if (!span) return NULL;
    PyObject *result = auto_timed_call(span, PyObject_Vectorcall, self->target, args, count, names);
    Py_DECREF(span);
    return result;
}

static PyObject *hook_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return wrapper_new(type, args, &PyDict_Type, hook_call);
}

static PyMemberDef hook_members[] = {
    {"__wrapped__", T_OBJECT, offsetof(Wrapper, target), READONLY, NULL},
    {0},
};

PyTypeObject HookType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kprof._native._engine.hook",
    WRAPPER_SLOTS,
    .tp_new = hook_new,
    .tp_members = hook_members,
};

/* `self` is (numba's entry point, the id of its dispatcher, the signature's number). */
static PyObject *call_numbered_entry_point(PyObject *self, PyObject *args, PyObject *keywords) {
    if (kp_watchers() & KP_WATCH_SINKS) {
        Caller *caller = current_caller();
        if (!caller) return NULL;
        kp_track *track = caller->track;
        kp_frame *top = track->depth ? &track->frames[track->depth - 1] : NULL;
        /* Only timed_call gives a frame one of these two origins. */
        if (top && (top->origin == KP_BEGIN_HOOK || top->origin == KP_BEGIN_CALL) &&
            top->callable_id == (uintptr_t)PyLong_AsVoidPtr(PyTuple_GET_ITEM(self, 1))) {
            uint64_t flags = PyLong_AsSize_t(PyTuple_GET_ITEM(self, 2)) << KP_END_SIGNATURE_SHIFT;
            top->owner = (top->owner & OWNER_TOKEN_MASK) | flags << OWNER_FLAGS_SHIFT;
        }
    }
    PyObject *entry_point = PyTuple_GET_ITEM(self, 0);
    void (*function)(void) = (void (*)(void))PyCFunction_GET_FUNCTION(entry_point);
    return ((PyCFunctionWithKeywords)function)(PyCFunction_GET_SELF(entry_point), args, keywords);
}

PyObject *numbered_entry_point(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyMethodDef definition = {"numbered_entry_point", METHOD(call_numbered_entry_point),
                                     METH_VARARGS | METH_KEYWORDS, NULL};
    PyObject *entry_point;
    unsigned long long dispatcher_id;
    unsigned char number;
    if (!PyArg_ParseTuple(args, "OKb", &entry_point, &dispatcher_id, &number)) return NULL;
    if (!PyCFunction_Check(entry_point) ||
        PyCFunction_GET_FLAGS(entry_point) != definition.ml_flags)
        Py_RETURN_NONE;
    PyObject *self =
        Py_BuildValue("OKi", entry_point, dispatcher_id, Py_MIN(number, KP_MAX_SIGNATURE));
    PyObject *numbered = self ? PyCFunction_New(&definition, self) : NULL;
    Py_XDECREF(self);
    return numbered;
}

/* A NumPy ufunc has no class to hook, but each has its own vectorcall pointer. Replacing that
 * pointer keeps the object's type and identity. This holds the objects that were changed:
 * {id(object): (object, span, original pointer)} */
static PyObject *ATOMIC_WITHOUT_GIL intercepted;

static void set_vectorcall(PyObject *object, vectorcallfunc function) {
    char *slot = (char *)object + Py_TYPE(object)->tp_vectorcall_offset;
    __atomic_store_n((vectorcallfunc *)slot, function, __ATOMIC_RELEASE);
}

static vectorcallfunc original_vectorcall(PyObject *entry) {
    return (vectorcallfunc)(uintptr_t)PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 2));
}

static PyObject *intercepted_call(PyObject *object, PyObject *const *args, size_t count,
                                  PyObject *names) {
    PyObject *entry = lookup_by_address(intercepted, object);
    /* With no entry, another thread has restored the original pointer since this call began. */
    if (!entry) return PyErr_Occurred() ? NULL : PyObject_Vectorcall(object, args, count, names);
    PyObject *result = auto_timed_call(PyTuple_GET_ITEM(entry, 1), original_vectorcall(entry),
                                       object, args, count, names);
    Py_DECREF(entry);
    return result;
}

/* Replaces the object's pointer, unless that has been done. Returns -1 with an exception. */
static int add_intercept(PyObject *object, PyObject *span) {
    vectorcallfunc original = PyVectorcall_Function(object);
    if (!original || original == intercepted_call) return 0;
    if (!intercepted && !(intercepted = PyDict_New())) return -1;
    PyObject *key = PyLong_FromVoidPtr(object);
    PyObject *entry = Py_BuildValue("OOK", object, span, (unsigned long long)(uintptr_t)original);
    int result = key && entry ? PyDict_SetItem(intercepted, key, entry) : -1;
    Py_XDECREF(key);
    Py_XDECREF(entry);
    if (result == 0) set_vectorcall(object, intercepted_call);
    return result;
}

PyObject *intercept(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *span;
    if (!PyArg_ParseTuple(args, "OO!", &object, &SpanType, &span)) return NULL;
    lock_setup();
    int result = add_intercept(object, span);
    unlock_setup();
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *end_intercepts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (!intercepted) Py_RETURN_NONE;
    lock_setup();
    PyObject *entries = PyDict_Values(intercepted);
    for (Py_ssize_t i = 0; entries && i < PyList_GET_SIZE(entries); i++) {
        PyObject *entry = PyList_GET_ITEM(entries, i);
        set_vectorcall(PyTuple_GET_ITEM(entry, 0), original_vectorcall(entry));
    }
    if (entries) PyDict_Clear(intercepted);
    unlock_setup();
    if (!entries) return NULL;
    Py_DECREF(entries); /* last: freeing a ufunc can run any code */
    Py_RETURN_NONE;
}
