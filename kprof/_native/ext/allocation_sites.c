/* Naming a memory block after its allocation site: the line of Python that allocates it.
 *
 * This runs inside an allocator, where an array may be only partly initialised. So it must run no
 * Python code: no garbage collection, no finalizer and no signal handler. */
#include "engine.h"

#include "arrays.h"

#if PY_VERSION_HEX < 0x030D0000 /* it became public in Python 3.13 */
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

enum { SITE_COUNT = 1024, MAX_FRAMES = 32 };
/* Special values in place of a label: do not record the block, or look at the calling frame. */
#define LEAVE_OUT 0
#define USE_CALLER UINT32_MAX

/* A tuple of rules, each (prefix of a file's path, function name or None for any, action). The
 * first rule that matches a frame applies. The action True names the block after the frame's line,
 * False leaves the block out, and None looks at the calling frame. If no rule matches, the action
 * is True. */
static PyObject *rules;

/* A cache of the labels of recent sites. An entry does not hold the code object, since freeing that
 * can run callbacks. It holds the strings and bytes that determine the label. The code's address
 * alone would not do: in a notebook cell, the next statement reuses it. */
static struct AllocationSite {
    PyObject *file, *function, *line_table;
    int first_line;
    int offset; /* of the allocating instruction */
    uint32_t label;
} sites[SITE_COUNT];

/* Returns the action of the first rule that matches the code, as a borrowed reference. */
static PyObject *action_for(const PyCodeObject *code) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rules); i++) {
        PyObject **rule = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(rules, i), 0);
        if (PyUnicode_Tailmatch(code->co_filename, rule[0], 0, PY_SSIZE_T_MAX, -1) == 1 &&
            (rule[1] == Py_None || PyUnicode_Compare(code->co_name, rule[1]) == 0))
            return rule[2];
    }
    return Py_True;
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

/* Returns the label for a block that this frame allocates, or LEAVE_OUT or USE_CALLER. */
static uint32_t label_of_frame(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code); /* the frame keeps it alive */
    int offset = PyFrame_GetLasti(frame);
    struct AllocationSite *site =
        &sites[((uintptr_t)code / 16 + (uintptr_t)offset / 2) % SITE_COUNT];
    if (site->line_table == code->co_linetable && site->offset == offset &&
        site->file == code->co_filename && site->function == code->co_qualname &&
        site->first_line == code->co_firstlineno)
        return site->label;

    PyObject *action = action_for(code);
    site->label = action == Py_False ? LEAVE_OUT : USE_CALLER;
    if (action == Py_True)
        site->label = label_of_line(code->co_filename, PyFrame_GetLineNumber(frame));
    site->offset = offset;
    site->first_line = code->co_firstlineno;
    Py_XSETREF(site->file, Py_NewRef(code->co_filename));
    Py_XSETREF(site->function, Py_NewRef(code->co_qualname));
    Py_XSETREF(site->line_table, Py_NewRef(code->co_linetable));
    return site->label;
}

/* The kp_block_namer: walks up the Python stack to the first frame that the rules accept. */
static uint32_t name_block(uint32_t fallback, uint32_t *track_id) {
    /* Frames can be read only with the GIL. In Python 3.11 this call returns the state of whichever
     * thread holds it, so check that the state is this thread's. */
    PyThreadState *state = PyThreadState_GetUnchecked();
    if (!state || state != PyGILState_GetThisThreadState()) return fallback;

    SavedError saved;
    PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    int gc_was_enabled = PyGC_Disable();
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
    Py_XSETREF(rules, Py_NewRef(table));
    for (int i = 0; i < SITE_COUNT; i++) Py_CLEAR(sites[i].line_table);
    kprof_set_block_namer(name_block);
    Py_RETURN_NONE;
}
