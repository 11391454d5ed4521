/* Naming a block after the line of Python that allocates it.
 *
 * This runs inside an allocator, where an array may be half made. So it runs no Python code: no
 * collection, no finalizer and no signal handler. */
#include "engine.h"

#include "blocks.h"

enum { PLACE_COUNT = 1024, MOST_FRAMES = 32 };
/* What a place has in the stead of a label. */
#define LEAVE_OUT 0
#define ASK_CALLER UINT32_MAX

/* ((start of a file's path, a function's name or None, verdict), ...). The first that
 * fits holds: True names the block after the line, False leaves it out, None asks the caller. */
static PyObject *rules;

/* Recent places. Freeing code can run callbacks, so an entry holds only the strings and bytes that
 * decide its label. The code's address would not do: the next statement of a cell takes it over. */
static struct Place {
    PyObject *file, *function, *lines;
    int first_line, offset;
    uint32_t label;
} places[PLACE_COUNT];

static PyObject *verdict_on(const PyCodeObject *code) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rules); i++) {
        PyObject **rule = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(rules, i), 0);
        if (PyUnicode_Tailmatch(code->co_filename, rule[0], 0, PY_SSIZE_T_MAX, -1) == 1 &&
            (rule[1] == Py_None || PyUnicode_Compare(code->co_name, rule[1]) == 0))
            return rule[2];
    }
    return Py_True;
}

/* Where a file's short name starts: at its package if it is installed, since every library has a
 * core.py, and otherwise after its folder. */
static Py_ssize_t short_name_start(PyObject *file) {
    static const char *const folders[] = {"/site-packages/", "/dist-packages/"};
    Py_ssize_t length = PyUnicode_GET_LENGTH(file), start = 0;
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        PyObject *folder = PyUnicode_FromString(folders[i]);
        Py_ssize_t at = folder ? PyUnicode_Find(file, folder, start, length, -1) : -1;
        if (at >= 0) start = at + PyUnicode_GET_LENGTH(folder);
        Py_XDECREF(folder);
    }
    return start ? start : PyUnicode_FindChar(file, '/', 0, length, -1) + 1;
}

static uint32_t label_of_line(PyObject *file, int line) {
    PyObject *base = PyUnicode_Substring(file, short_name_start(file), PyUnicode_GET_LENGTH(file));
    PyObject *name = base ? PyUnicode_FromFormat("%U:%d", base, line) : NULL;
    kp_text text;
    PyObject *bytes = name ? encode_text(name, &text) : NULL;
    uint32_t label = bytes ? kprof_label(KP_MEMORY, 0, text, KP_HOST, 0) : 0;
    Py_XDECREF(bytes);
    Py_XDECREF(name);
    Py_XDECREF(base);
    return label ? label : ASK_CALLER;
}

static uint32_t label_of_frame(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code); /* the frame has it */
    int offset = PyFrame_GetLasti(frame);
    struct Place *place = &places[((uintptr_t)code / 16 + (uintptr_t)offset / 2) % PLACE_COUNT];
    if (place->lines == code->co_linetable && place->offset == offset &&
        place->file == code->co_filename && place->function == code->co_qualname &&
        place->first_line == code->co_firstlineno)
        return place->label;

    PyObject *verdict = verdict_on(code);
    place->label = verdict == Py_False ? LEAVE_OUT : ASK_CALLER;
    if (verdict == Py_True)
        place->label = label_of_line(code->co_filename, PyFrame_GetLineNumber(frame));
    place->offset = offset;
    place->first_line = code->co_firstlineno;
    Py_XSETREF(place->file, Py_NewRef(code->co_filename));
    Py_XSETREF(place->function, Py_NewRef(code->co_qualname));
    Py_XSETREF(place->lines, Py_NewRef(code->co_linetable));
    return place->label;
}

static uint32_t name_block(uint32_t unknown) {
    PyThreadState *state = _PyThreadState_UncheckedGet(); /* in Python 3.11, any thread's */
    if (!state || state != PyGILState_GetThisThreadState()) return unknown;

    Pending pending;
    PyErr_Fetch(&pending.type, &pending.value, &pending.traceback);
    int collecting = PyGC_Disable();
    recall_task(state);
    uint32_t label = ASK_CALLER;
    PyFrameObject *frame = PyThreadState_GetFrame(state);
    for (int depth = 1; frame; depth++) {
        label = label_of_frame(frame);
        bool goes_on = label == ASK_CALLER && depth < MOST_FRAMES;
        Py_SETREF(frame, goes_on ? PyFrame_GetBack(frame) : NULL);
    }
    if (collecting) PyGC_Enable();
    PyErr_Restore(pending.type, pending.value, pending.traceback);
    return label == ASK_CALLER ? unknown : label;
}

PyObject *set_place_rules(PyObject *Py_UNUSED(module), PyObject *table) {
    if (!PyTuple_Check(table)) return PyErr_BadArgument(), NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table); i++) {
        PyObject *rule = PyTuple_GET_ITEM(table, i), *start, *function, *verdict;
        if (!PyArg_ParseTuple(rule, "UOO", &start, &function, &verdict)) return NULL;
    }
    Py_XSETREF(rules, Py_NewRef(table));
    for (int i = 0; i < PLACE_COUNT; i++) Py_CLEAR(places[i].lines);
    kprof_set_block_namer(name_block);
    Py_RETURN_NONE;
}
