/* Sharing the module's state between threads on free-threaded Python.
 *
 * Everything here has two definitions. With a GIL, it compiles to a plain access or to nothing.
 * Without one, each kind of state is protected in its own way, so that an event takes no lock:
 *
 *   a number or a flag                    ATOMIC_WITHOUT_GIL
 *   an object that Python replaces        Global
 *   an entry of a cache                   SeqLock
 *   an item of a dictionary or a list     dict_item and list_number, never a borrowed reference
 *   what changes as a recording starts    lock_setup */
#ifndef KPROF_FREE_THREADING_H
#define KPROF_FREE_THREADING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#ifdef Py_GIL_DISABLED
#define ATOMIC_WITHOUT_GIL _Atomic
#else
#define ATOMIC_WITHOUT_GIL
#endif

/* A global variable that holds an object, which one thread may replace while others use it. */
typedef struct {
    /* With a GIL, the object. Without one, a list with the object as its only item: CPython can
     * take a reference to a list's item without a lock, even while the item is being replaced. */
    PyObject *ATOMIC_WITHOUT_GIL holder;
} Global;

/* A sequence lock. Readers write nothing: they read the data, and then check that the version has
 * not changed. Nobody waits for it, so it suits a cache, where a conflict is only a miss. */
typedef struct {
    ATOMIC_WITHOUT_GIL uint32_t version; /* odd while a writer has the lock */
} SeqLock;

#ifdef Py_GIL_DISABLED

/* Returns the variable's object, or NULL if it has none, for a use that runs no Python code. Then
 * pass it to global_release. For any other use, call global_get. */
static inline PyObject *global_acquire(Global *global) {
    PyObject *list = global->holder;
    return list ? PyList_GetItemRef(list, 0) : NULL;
}

static inline void global_release(PyObject *object) { Py_XDECREF(object); }

/* Stores a new reference to `object`, and releases the old object, which can run any code.
 * Returns -1 with an exception on failure. */
static inline int global_set(Global *global, PyObject *object) {
    if (!global->holder) {
        PyObject *list = Py_BuildValue("[O]", object), *expected = NULL;
        if (!list) return -1;
        if (atomic_compare_exchange_strong(&global->holder, &expected, list)) return 0;
        Py_DECREF(list);
    }
    PyObject *old = global_acquire(global); /* so that it is not freed under the list's lock */
    int result = PyList_SetItem(global->holder, 0, Py_NewRef(object));
    global_release(old);
    return result;
}

/* Returns the version to pass to seqlock_unchanged, once the data has been read. */
static inline uint32_t seqlock_version(const SeqLock *lock) { return lock->version; }

static inline bool seqlock_unchanged(const SeqLock *lock, uint32_t version) {
    return version % 2 == 0 && lock->version == version;
}

/* Takes the lock for writing, and returns true, unless another thread has it. */
static inline bool seqlock_try_lock(SeqLock *lock) {
    return atomic_fetch_or(&lock->version, 1) % 2 == 0;
}

static inline void seqlock_unlock(SeqLock *lock) { lock->version++; }

/* Returns a new reference to `dict[key]`, or NULL. A missing key sets no exception. */
static inline PyObject *dict_item(PyObject *dict, PyObject *key) {
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
}

/* Returns `list[index]`, which must exist and be an int that is not negative. */
static inline unsigned long list_number(PyObject *list, Py_ssize_t index) {
    PyObject *item = PyList_GetItemRef(list, index);
    unsigned long number = PyLong_AsUnsignedLong(item);
    Py_DECREF(item);
    return number;
}

/* Guards the hooks and rules that a recording installs. No Python code may run under it. */
extern PyMutex setup_mutex;

/* Python is not built with ThreadSanitizer, which therefore has to be told about this lock. */
static inline void lock_setup(void) {
    PyMutex_Lock(&setup_mutex);
#ifdef __SANITIZE_THREAD__
    __tsan_acquire(&setup_mutex);
#endif
}

static inline void unlock_setup(void) {
#ifdef __SANITIZE_THREAD__
    __tsan_release(&setup_mutex);
#endif
    PyMutex_Unlock(&setup_mutex);
}

#else

static inline PyObject *global_acquire(Global *global) { return global->holder; }
static inline void global_release(PyObject *Py_UNUSED(object)) {}

static inline int global_set(Global *global, PyObject *object) {
    Py_XSETREF(global->holder, Py_NewRef(object));
    return 0;
}

static inline uint32_t seqlock_version(const SeqLock *Py_UNUSED(lock)) { return 0; }

static inline bool seqlock_unchanged(const SeqLock *Py_UNUSED(lock), uint32_t Py_UNUSED(version)) {
    return true;
}

static inline bool seqlock_try_lock(SeqLock *Py_UNUSED(lock)) { return true; }
static inline void seqlock_unlock(SeqLock *Py_UNUSED(lock)) {}

static inline PyObject *dict_item(PyObject *dict, PyObject *key) {
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
}

static inline unsigned long list_number(PyObject *list, Py_ssize_t index) {
    return PyLong_AsUnsignedLong(PyList_GET_ITEM(list, index));
}

static inline void lock_setup(void) {}
static inline void unlock_setup(void) {}

#endif

/* Returns a new reference to the variable's object, or NULL if it has none. */
static inline PyObject *global_get(Global *global) {
    PyObject *object = Py_XNewRef(global_acquire(global));
    global_release(object);
    return object;
}

#endif
