/* What the files of the Python module share. kprof/core/pyengine/ defines the same behaviour. */
#ifndef KPROF_ENGINE_H
#define KPROF_ENGINE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "kprof.h"

/* CPython's method tables want this cast; the stop at void(*)(void) tells the compiler so. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Where the calling code is. */
typedef struct {
    kp_thread *thread;
    kp_track *track;
    uint64_t state_id, context_version; /* `track` holds while these two do */
    bool *muted;
} Here;

typedef struct {
    PyObject_HEAD
    PyObject *name, *file; /* with None for a file, each entry looks at its caller */
    unsigned int dev_id, line;
    unsigned char category;
    long long bytes, flops; /* negative if not declared */
    unsigned long long subject;
    uint64_t owner;
    uint32_t label;
    bool ever_opened;
} Span;

/* An exception set aside, so that listeners can run. */
typedef struct {
    PyObject *type, *value, *traceback;
} Pending;

/* here.c. NULL means that an exception is set. */
extern PyTypeObject TrackType;
extern _Thread_local Here last_here KP_FAST_TLS;
Here *look_again(PyThreadState *state);

static inline bool still_holds(const Here *known, const PyThreadState *state) {
    return known->track && known->context_version == state->context_ver &&
           known->state_id == state->id;
}

/* Every step of a task enters the task's contextvars context, which bumps this version. So the
 * finder runs once a step, and not once an event. */
static inline Here *find_here(void) {
    PyThreadState *state = PyThreadState_Get();
    return KP_UNLIKELY(!still_holds(&last_here, state)) ? look_again(state) : &last_here;
}

PyObject *set_task_finder(PyObject *module, PyObject *finder);
PyObject *set_task_table(PyObject *module, PyObject *args);
/* Lets native code know the running task's track, if it has one. It runs no Python code. */
void recall_task(PyThreadState *state);

/* label.c. None of the three raises. */
uint32_t span_label(Span *span);
uint32_t intern_span(Span *span);
uint32_t caller_label(PyObject *name, uint8_t category, uint32_t dev_id);
/* Points `text` at a string's UTF-8. Returns the object that owns the bytes, or NULL. */
PyObject *encode_text(PyObject *string, kp_text *text);

/* deliver.c. A failure is an interrupt that belongs to the program. */
int deliver_init(void);
int deliver(Here *here, const kp_record *record, uint8_t category, PyObject *name, uint32_t dev_id);
PyObject *set_routes(PyObject *module, PyObject *args);
PyObject *set_block_builder(PyObject *module, PyObject *builder);
PyObject *set_muted(PyObject *module, PyObject *muted);
PyObject *delivering_late(PyObject *module, PyObject *unused);
PyObject *flush(PyObject *module, PyObject *unused);

static inline bool listeners_can_hear(const Here *here) {
    return kp_watchers() & KP_WATCH_LISTENERS && !*here->muted;
}

/* span.c */
extern PyTypeObject SpanType;
extern uint64_t last_owner; /* guarded by the GIL */
static inline uint64_t new_owner(void) { return ++last_owner; }
PyObject *span_like(Span *model, PyObject *name);
int open_span(Here *here, Span *span, uint64_t owner, uint8_t origin);
/* Keeps an exception that is in flight, and returns -1 if one is set afterwards. */
int close_span(uint64_t owner, uint8_t flags);
PyObject *push_region(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *pop_region(PyObject *module, PyObject *unused);
PyObject *mark(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *emit_section(PyObject *module, PyObject *args);
/* Opens a span whose record has its fields already. Listeners get `told`, a name or a builder. */
int open_span_with(Here *here, Span *span, kp_record *record, PyObject *told);

static inline unsigned declared_fields(const Span *span, kp_field *fields) {
    unsigned count = 0;
    if (span->bytes >= 0) fields[count++] = (kp_field){KP_FIELD_BYTES, span->bytes};
    if (span->flops >= 0) fields[count++] = (kp_field){KP_FIELD_FLOPS, span->flops};
    return count;
}

/* Whether its begin needs no field, and no listener is to hear of it. */
static inline bool is_plain(const Span *span) {
    return (span->bytes & span->flops) < 0 && !(kp_watchers() & KP_WATCH_LISTENERS);
}

/* details.c */
PyObject *open_detailed(PyObject *module, PyObject *args);
PyObject *emit(PyObject *module, PyObject *args);

/* calls.c, shortcuts.c and hooks.c */
extern PyTypeObject TracedType, HookType;
PyObject *shortcut(PyObject *module, PyObject *args);
PyObject *pattern(PyObject *module, PyObject *args);
PyObject *intercept(PyObject *module, PyObject *args);
PyObject *end_intercepts(PyObject *module, PyObject *unused);

/* imports.c. `inside` is any address in the shared object. Returns whether it imports `name`. */
bool redirect_import(const void *inside, const char *name, uintptr_t function);

/* places.c */
PyObject *set_place_rules(PyObject *module, PyObject *rules);

/* memory.c */
PyObject *watch_numpy(PyObject *module, PyObject *args);
PyObject *heard_numpy(PyObject *module, PyObject *unused);
PyObject *watch_nrt(PyObject *module, PyObject *args);
PyObject *rename_block(PyObject *module, PyObject *args);
PyObject *emit_native_blocks(PyObject *module, PyObject *times);
PyObject *watching_blocks(PyObject *module, PyObject *unused);

/* forms.c */
PyObject *have_forms(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* jit.c */
PyObject *native_symbols(PyObject *module, PyObject *unused);
PyObject *watch_parallel_for(PyObject *module, PyObject *args);
PyObject *name_loop(PyObject *module, PyObject *args);
PyObject *record_all_loops(PyObject *module, PyObject *all);
PyObject *emit_native_spans(PyObject *module, PyObject *times);

#endif
