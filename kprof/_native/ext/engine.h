/* Declarations that the files of the C engine's Python module share.
 *
 * kprof/core/pyengine/ has the same interface and behaviour. Its docstrings describe the functions
 * that Python calls. */
#ifndef KPROF_ENGINE_H
#define KPROF_ENGINE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "free_threading.h"
#include "kprof.h"

/* Casts a function for a method table. Going through void (*)(void) avoids a compiler warning. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* The thread and the track on which the calling Python code runs. */
typedef struct {
    kp_thread *thread;
    kp_track *track; /* the running task's, or else the thread's; NULL if unknown */
    /* From the PyThreadState. `track` is valid for as long as these two do not change. */
    uint64_t state_id, context_version;
    bool *muted; /* see kprof_thread_muted */
} Caller;

/* `engine.Track`: the track of a task. kprof/core/tasks.py says what counts as one. */
typedef struct Track {
    PyObject_HEAD
    kp_track track;
    _Atomic uintptr_t key;      /* in task_index.c, or 0 if the track is not there */
    struct Track *_Atomic next; /* in its bucket of that index */
} Track;

/* `engine.Span`: a reusable context manager that records a span each time it is entered. */
typedef struct {
    PyObject_HEAD
    PyObject *name;
    PyObject *file; /* if None, each entry takes the file and line of the calling code */
    unsigned int dev_id, line;
    unsigned char category;
    long long bytes, flops;         /* negative if not declared */
    unsigned long long callable_id; /* the id() of the callable that the span times, or 0 */
    uint64_t owner;                 /* the token that matches its exits with its entries */
    /* Only these two change while the span is in use, which may be on several threads at once. */
    ATOMIC_WITHOUT_GIL uint32_t label;   /* cached; stays 0 if `file` is None */
    ATOMIC_WITHOUT_GIL bool ever_opened; /* if false, an exit has nothing to close */
} Span;

/* An exception that has been fetched, so that other Python code can run before it is restored. */
typedef struct {
    PyObject *type, *value, *traceback;
} SavedError;

/* tracks.c */

extern PyTypeObject TrackType;
extern _Thread_local Caller cached_caller KP_FAST_TLS;
/* Finds the track again, and updates `cached_caller`. Returns it, or NULL with an exception. */
Caller *refresh_caller(PyThreadState *state);

static inline bool caller_is_valid(const Caller *caller, const PyThreadState *state) {
    return caller->track && caller->context_version == state->context_ver &&
           caller->state_id == state->id;
}

/* Returns the calling code's thread and track, or NULL with an exception. `context_ver` goes up at
 * every step of an asyncio or trio task, and at every switch of greenlets. So the task is looked up
 * once for each step, and not for each event. */
static inline Caller *current_caller(void) {
    PyThreadState *state = PyThreadState_Get();
    if (KP_UNLIKELY(!caller_is_valid(&cached_caller, state))) return refresh_caller(state);
    return &cached_caller;
}

PyObject *set_task_finder(PyObject *module, PyObject *finder);
PyObject *switch_track(PyObject *module, PyObject *track);

/* task_index.c */

/* Notes that `track` is that of the task that the calling thread is running. NULL means none. */
void index_running_track(Track *track, const PyThreadState *state);
void unindex_track(Track *track);
/* Returns the id of the running task's track if `cached_caller` is out of date, and otherwise 0.
 * It runs no Python code, so it is safe inside an allocator. */
uint32_t indexed_track_id(const PyThreadState *state);

/* labels.c. The functions that return a label never raise; they return 0 on failure. */

/* Returns the span's label, interning it if necessary. May return 0 if no sink is open. */
uint32_t span_label(Span *span);
/* Interns the span's label, whether or not a sink is open. */
uint32_t intern_span(Span *span);
/* Returns the label of `name` at the calling Python line, or 0 if no sink is open. */
uint32_t caller_label(PyObject *name, uint8_t category, uint32_t dev_id);
/* Points `text` at a string's UTF-8. Returns a new reference to the object that owns those bytes,
 * or NULL with an exception. */
PyObject *encode_text(PyObject *string, kp_text *text);

/* delivery.c */

int deliver_init(void);
/* Gives a record's event to listeners. `name` is a string, a callable that builds the event, or
 * None. Listeners' own exceptions are reported and not raised, so -1 means an interrupt, such as
 * KeyboardInterrupt, that the program must see. */
int deliver(Caller *caller, const kp_record *record, uint8_t category, PyObject *name,
            uint32_t dev_id);
PyObject *set_routes(PyObject *module, PyObject *args);
PyObject *set_native_event_builder(PyObject *module, PyObject *builder);
PyObject *set_muted(PyObject *module, PyObject *muted);
PyObject *is_delivering_queued(PyObject *module, PyObject *unused);
PyObject *flush(PyObject *module, PyObject *unused);

/* Whether the calling thread's events should go to listeners. */
static inline bool should_deliver(const Caller *caller) {
    return kp_watchers() & KP_WATCH_LISTENERS && !*caller->muted;
}

/* spans.c */

extern PyTypeObject SpanType;
/* new_owner returns a token that no other span of this process has. */
#ifdef Py_GIL_DISABLED
/* Each thread reserves a range of tokens at a time, so that threads seldom share a counter. */
enum { OWNERS_PER_RANGE = 1 << 16 };
extern _Atomic uint64_t reserved_owners;
extern _Thread_local uint64_t last_owner KP_FAST_TLS;
static inline uint64_t new_owner(void) {
    if (KP_UNLIKELY(last_owner % OWNERS_PER_RANGE == 0))
        last_owner = atomic_fetch_add(&reserved_owners, OWNERS_PER_RANGE);
    return ++last_owner;
}
#else
extern uint64_t last_owner;
static inline uint64_t new_owner(void) { return ++last_owner; }
#endif
/* Returns a span with this name, and the type, category and device of `model`. */
PyObject *span_like(Span *model, PyObject *name);
/* Begins a span, which close_span ends by its `owner`. Returns -1 with an exception on failure. */
int open_span(Caller *caller, Span *span, uint64_t owner, uint8_t origin);
/* A call that is about to be made, in the form of a vectorcall. */
typedef struct {
    PyObject *callable;
    PyObject *const *args;
    size_t count;
    PyObject *names;
    uint8_t origin; /* with KP_BEGIN_HOOK, the first argument is the object that is being called */
} Call;
/* Like open_span, and lets listeners see the call through `current_call`. */
int open_call_span(Caller *caller, Span *span, uint64_t owner, const Call *call);
PyObject *current_call(PyObject *module, PyObject *unused);
/* Begins a span whose record has its fields set already. */
int open_span_with(Caller *caller, Span *span, kp_record *record, PyObject *name_or_builder);
/* During a call, a signature's entry point (hooks.c) may add END flags to the owner token of the
 * call's frame. The token then fails the usual tests, and only close_span's last resort finds it,
 * so other spans pay nothing for this. The flags lie below the top two bits, which tell Python's
 * tokens (00) from those of Kokkos (01), compiled code (10) and NVTX (11). */
enum { OWNER_FLAGS_SHIFT = 54 };
#define OWNER_TOKEN_MASK (~(UINT64_C(0xFF) << OWNER_FLAGS_SHIFT))
/* Ends the innermost span with this owner, and first any spans that are open inside it. An
 * exception that is set on entry is preserved. Returns -1 if one is set on return. */
int close_span(uint64_t owner, uint8_t flags);
PyObject *push_region(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *pop_region(PyObject *module, PyObject *unused);
PyObject *mark(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *emit_section(PyObject *module, PyObject *args);

/* Stores the span's declared bytes and flops in `fields`. Returns how many fields that took. */
static inline unsigned declared_fields(const Span *span, kp_field *fields) {
    unsigned count = 0;
    if (span->bytes >= 0) fields[count++] = (kp_field){KP_FIELD_BYTES, span->bytes};
    if (span->flops >= 0) fields[count++] = (kp_field){KP_FIELD_FLOPS, span->flops};
    return count;
}

/* Whether kprof_begin_plain can be used: the span has no fields, and there are no listeners. */
static inline bool is_plain(const Span *span) {
    bool no_fields = (span->bytes & span->flops) < 0; /* both are negative */
    return no_fields && !(kp_watchers() & KP_WATCH_LISTENERS);
}

/* detailed_events.c */

PyObject *open_detailed(PyObject *module, PyObject *args);
PyObject *emit(PyObject *module, PyObject *args);

/* calls.c and hooks.c */

extern PyTypeObject TracedType, HookType;
PyObject *set_result_check(PyObject *module, PyObject *check);
PyObject *numbered_entry_point(PyObject *module, PyObject *args);
PyObject *intercept(PyObject *module, PyObject *args);
PyObject *end_intercepts(PyObject *module, PyObject *unused);

/* shortcuts.c */

PyObject *annotation_shortcut(PyObject *module, PyObject *args);
PyObject *pattern_shortcut(PyObject *module, PyObject *args);
PyObject *have_forms(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* redirect_import.c */

/* Makes the shared library that contains the address `inside` call `function` in place of the
 * imported function `name`. Returns whether it found and changed such an import. */
bool redirect_import(const void *inside, const char *name, uintptr_t function);

/* allocation_sites.c */

PyObject *set_allocation_site_rules(PyObject *module, PyObject *rules);

/* allocators.c */

PyObject *watch_numpy(PyObject *module, PyObject *args);
PyObject *numpy_has_reported(PyObject *module, PyObject *unused);
PyObject *watch_nrt(PyObject *module, PyObject *args);
PyObject *rename_block(PyObject *module, PyObject *args);
PyObject *emit_native_blocks(PyObject *module, PyObject *times);
PyObject *watching_blocks(PyObject *module, PyObject *unused);

/* compiled_code.c */

PyObject *native_symbols(PyObject *module, PyObject *unused);
PyObject *watch_parallel_for(PyObject *module, PyObject *args);
PyObject *name_loop(PyObject *module, PyObject *args);
PyObject *record_all_loops(PyObject *module, PyObject *all);
PyObject *emit_native_spans(PyObject *module, PyObject *times);

#endif
