/* Turning Python's names and frames into libkprof's label ids. */
#include "engine.h"

enum { SITE_COUNT = 512 };

/* A cache of the labels of recent call sites. An entry keeps references to its objects, so their
 * addresses cannot be reused while it exists. */
static struct Site {
    PyObject *ATOMIC_WITHOUT_GIL name, *ATOMIC_WITHOUT_GIL code;
    ATOMIC_WITHOUT_GIL int offset; /* of the calling instruction in `code` */
    ATOMIC_WITHOUT_GIL uint32_t dev_id, label;
    ATOMIC_WITHOUT_GIL uint8_t category;
} sites[SITE_COUNT];
static SeqLock site_locks[SITE_COUNT];

PyObject *encode_text(PyObject *string, kp_text *text) {
    Py_ssize_t size;
    text->bytes = PyUnicode_AsUTF8AndSize(string, &size);
    if (text->bytes) {
        text->size = (size_t)size;
        return Py_NewRef(string);
    }
    PyErr_Clear(); /* the string has a lone surrogate, which strict UTF-8 refuses */
    PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", "surrogatepass");
    if (bytes) *text = (kp_text){PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
    return bytes;
}

/* Interns a label from Python strings. `file` may be NULL. */
static uint32_t intern(PyObject *name, uint8_t category, uint32_t dev_id, PyObject *file,
                       uint32_t line) {
    kp_text name_text, file_text = {"", 0};
    PyObject *name_bytes = encode_text(name, &name_text);
    PyObject *file_bytes = file && name_bytes ? encode_text(file, &file_text) : NULL;
    uint32_t label = 0;
    if (PyErr_Occurred()) PyErr_Clear();
    else label = kprof_label(category, dev_id, name_text, file_text, line);
    Py_XDECREF(name_bytes);
    Py_XDECREF(file_bytes);
    return label;
}

uint32_t caller_label(PyObject *name, uint8_t category, uint32_t dev_id) {
    if (!(kp_watchers() & KP_WATCH_SINKS)) return 0;
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame) return intern(name, category, dev_id, NULL, 0);

    PyCodeObject *code = PyFrame_GetCode(frame);
    int offset = PyFrame_GetLasti(frame);
    uintptr_t hash = ((uintptr_t)name ^ (uintptr_t)code) / 16 + (uintptr_t)offset;
    struct Site *site = &sites[hash % SITE_COUNT];
    SeqLock *lock = &site_locks[hash % SITE_COUNT];
    uint32_t version = seqlock_version(lock);
    if (site->name == name && site->code == (PyObject *)code && site->offset == offset &&
        site->category == category && site->dev_id == dev_id) {
        uint32_t cached_label = site->label;
        if (seqlock_unchanged(lock, version)) {
            Py_DECREF(code);
            return cached_label;
        }
    }
    int line = PyFrame_GetLineNumber(frame);
    uint32_t label = intern(name, category, dev_id, code->co_filename, line > 0 ? line : 0);
    if (!seqlock_try_lock(lock)) {
        Py_DECREF(code);
        return label;
    }
    PyObject *old_name = site->name, *old_code = site->code;
    site->name = Py_NewRef(name);
    site->code = (PyObject *)code;
    site->offset = offset;
    site->dev_id = dev_id;
    site->category = category;
    site->label = label;
    seqlock_unlock(lock);
    /* Release the old entry's objects last, since freeing them can run any code. */
    Py_XDECREF(old_name);
    Py_XDECREF(old_code);
    return label;
}

uint32_t intern_span(Span *span) {
    PyObject *file = span->file == Py_None ? NULL : span->file;
    return intern(span->name, span->category, span->dev_id, file, span->line);
}

uint32_t span_label(Span *span) {
    if (span->label) return span->label;
    if (span->file == Py_None) return caller_label(span->name, span->category, span->dev_id);
    if (kp_watchers() & KP_WATCH_SINKS) span->label = intern_span(span);
    return span->label;
}
