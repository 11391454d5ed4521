/* Naming a memory block after its allocation site: the line of Python that allocates it.
 *
 * This runs inside an allocator, where an array may be only partly initialised. So it must run no
 * Python code: no garbage collection, no finalizer and no signal handler. */
#include "engine.h"

#include <sched.h>

#include "arrays.h"

#if PY_VERSION_HEX < 0x030D0000 /* it became public in Python 3.13 */
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

enum { SITE_COUNT = 1024, MAX_FRAMES = 32 };
enum { NO_OFFSET = INT_MIN }; /* marks a cache entry that was made under earlier rules */
/* Special values in place of a label: do not record the block, or look at the calling frame. */
#define LEAVE_OUT 0
#define USE_CALLER UINT32_MAX

/* A tuple of rules, each (prefix of a file's path, function name or None for any, action). The
 * first rule that matches a frame applies. The action True names the block after the frame's line,
 * False leaves the block out, and None looks at the calling frame. If no rule matches, the action
 * is True. */
static Global rules;
static ATOMIC_WITHOUT_GIL uint32_t rules_version; /* goes up after each change of the rules */

/* A cache of the labels of recent sites. An entry does not hold the code object, since freeing that
 * can run callbacks. It holds the strings and bytes that determine the label. The code's address
 * alone would not do: in a notebook cell, the next statement reuses it. */
static struct AllocationSite {
    PyObject *ATOMIC_WITHOUT_GIL file, *ATOMIC_WITHOUT_GIL function, *ATOMIC_WITHOUT_GIL line_table;
    ATOMIC_WITHOUT_GIL int first_line;
    ATOMIC_WITHOUT_GIL int offset; /* of the allocating instruction */
    ATOMIC_WITHOUT_GIL uint32_t label;
} sites[SITE_COUNT];
static SeqLock site_locks[SITE_COUNT];

/* Returns the action of the first rule that matches the code: Py_True, Py_False or Py_None. */
static PyObject *action_for(const PyCodeObject *code) {
    PyObject *table = global_acquire(&rules), *action = Py_True;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table); i++) {
        PyObject **rule = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(table, i), 0);
        if (PyUnicode_Tailmatch(code->co_filename, rule[0], 0, PY_SSIZE_T_MAX, -1) == 1 &&
            (rule[1] == Py_None || PyUnicode_Compare(code->co_name, rule[1]) == 0)) {
            action = rule[2];
            break;
        }
    }
    global_release(table);
    return action;
}

/* Returns the index at which a file's short name starts. An installed file keeps its package, since
 * every library has a core.py. Any other file keeps only its base name. */
static Py_ssize_t short_name_start(PyObject *file) {
    static const char *const folders[] = {"/site-packages/", "/dist-packages/"};
    Py_ssize_t length = PyUnicode_GET_LENGTH(file), start = 0;
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        PyObject *folder = PyUnicode_FromString(folders[i]);
        Py_ssize_t index = folder ? PyUnicode_Find(file, folder, start, length, -1) : -1;
        if (index >= 0) start = index + PyUnicode_GET_LENGTH(folder);
        Py_XDECREF(folder);
    }
    return start ? start : PyUnicode_FindChar(file, '/', 0, length, -1) + 1;
}

/* Returns the label "FILE:LINE", or USE_CALLER if memory ran out. */
static uint32_t label_of_line(PyObject *file, int line) {
    PyObject *short_name =
        PyUnicode_Substring(file, short_name_start(file), PyUnicode_GET_LENGTH(file));
    PyObject *name = short_name ? PyUnicode_FromFormat("%U:%d", short_name, line) : NULL;
    kp_text text;
    PyObject *bytes = name ? encode_text(name, &text) : NULL;
    uint32_t label = bytes ? kprof_label(KP_MEMORY, 0, text, KP_HOST, 0) : 0;
    Py_XDECREF(bytes);
    Py_XDECREF(name);
    Py_XDECREF(short_name);
    return label ? label : USE_CALLER;
}

/* Finds the label of a site that is not in the cache, and stores it at `index`. */
static __attribute__((noinline)) uint32_t add_site(size_t index, PyFrameObject *frame,
                                                   PyCodeObject *code, int offset) {
    struct AllocationSite *site = &sites[index];
    SeqLock *lock = &site_locks[index];
    uint32_t used_rules = rules_version;
    PyObject *action = action_for(code);
    uint32_t label = action == Py_False ? LEAVE_OUT : USE_CALLER;
    if (action == Py_True) label = label_of_line(code->co_filename, PyFrame_GetLineNumber(frame));
    if (!seqlock_try_lock(lock)) return label;
    PyObject *old[] = {site->file, site->function, site->line_table};
    site->file = Py_NewRef(code->co_filename);
    site->function = Py_NewRef(code->co_qualname);
    site->line_table = Py_NewRef(code->co_linetable);
    site->first_line = code->co_firstlineno;
    site->offset = used_rules == rules_version ? offset : NO_OFFSET;
    site->label = label;
    seqlock_unlock(lock);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(old); i++) Py_XDECREF(old[i]);
    return label;
}

/* Returns the label for a block that this frame allocates, or LEAVE_OUT or USE_CALLER. */
static uint32_t label_of_frame(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code); /* the frame keeps it alive */
    int offset = PyFrame_GetLasti(frame);
    size_t index = ((uintptr_t)code / 16 + (uintptr_t)offset / 2) % SITE_COUNT;
    struct AllocationSite *site = &sites[index];
    SeqLock *lock = &site_locks[index];
    uint32_t version = seqlock_version(lock);
    if (site->line_table == code->co_linetable && site->offset == offset &&
        site->file == code->co_filename && site->function == code->co_qualname &&
        site->first_line == code->co_firstlineno) {
        uint32_t cached_label = site->label;
        if (seqlock_unchanged(lock, version)) return cached_label;
    }
    return add_site(index, frame, code, offset);
}

/* The kp_block_namer: walks up the Python stack to the first frame that the rules accept. */
static uint32_t name_block(uint32_t fallback, uint32_t *track_id) {
    /* Frames can be read only while the thread is attached to the interpreter. In Python 3.11 this
     * call returns the state of whichever thread holds the GIL, so check that it is this one's. */
    PyThreadState *state = PyThreadState_GetUnchecked();
    if (!state || state != PyGILState_GetThisThreadState()) return fallback;

    SavedError saved;
    PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    /* Only in Python 3.11 can creating an object start a garbage collection. Later versions must
     * leave the switch alone: without a GIL, other threads would see it change. */
    bool gc_was_enabled = PY_VERSION_HEX < 0x030C0000 && PyGC_Disable();
    *track_id = indexed_track_id(state);
    uint32_t label = USE_CALLER;
    PyFrameObject *frame = PyThreadState_GetFrame(state);
    for (int depth = 1; frame; depth++) {
        label = label_of_frame(frame);
        bool try_caller = label == USE_CALLER && depth < MAX_FRAMES;
        Py_SETREF(frame, try_caller ? PyFrame_GetBack(frame) : NULL);
    }
    if (gc_was_enabled) PyGC_Enable();
    PyErr_Restore(saved.type, saved.value, saved.traceback);
    return label == USE_CALLER ? fallback : label;
}

PyObject *set_allocation_site_rules(PyObject *Py_UNUSED(module), PyObject *table) {
    if (!PyTuple_Check(table)) {
        PyErr_BadArgument();
        return NULL;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table); i++) {
        PyObject *rule = PyTuple_GET_ITEM(table, i);
        PyObject *prefix, *function, *action;
        if (!PyArg_ParseTuple(rule, "UOO", &prefix, &function, &action)) return NULL;
    }
    if (global_set(&rules, table) < 0) return NULL;
    rules_version++;
    for (int i = 0; i < SITE_COUNT; i++) {
        while (!seqlock_try_lock(&site_locks[i])) sched_yield();
        sites[i].offset = NO_OFFSET;
        seqlock_unlock(&site_locks[i]);
    }
    kprof_set_block_namer(name_block);
    Py_RETURN_NONE;
}
