/* Python's interface to spans: the `Span` context manager, pushed regions, marks and sections. */
#include "engine.h"

#ifdef Py_GIL_DISABLED
_Atomic uint64_t reserved_owners;
_Thread_local uint64_t last_owner KP_FAST_TLS;

/* Threads that share a span must not all keep writing to it. */
static inline void set_ever_opened(Span *span) {
    if (!span->ever_opened) atomic_store_explicit(&span->ever_opened, true, memory_order_relaxed);
}
#else
uint64_t last_owner;

static inline void set_ever_opened(Span *span) { span->ever_opened = true; }
#endif

/* Moves the current exception into `saved`. An exception that was there becomes its __context__. */
static void save_error(SavedError *saved) {
    SavedError earlier = *saved;
    PyErr_Fetch(&saved->type, &saved->value, &saved->traceback);
    if (!earlier.type) return;
    PyErr_NormalizeException(&earlier.type, &earlier.value, &earlier.traceback);
    PyErr_NormalizeException(&saved->type, &saved->value, &saved->traceback);
    if (earlier.traceback) PyException_SetTraceback(earlier.value, earlier.traceback);
    if (saved->value != earlier.value) PyException_SetContext(saved->value, earlier.value);
    else Py_DECREF(earlier.value);
    Py_DECREF(earlier.type);
    Py_XDECREF(earlier.traceback);
}

/* Ends the track's innermost span, and delivers the end. Returns -1 for an interrupt. */
static int end_top(Caller *caller, uint8_t flags) {
    const kp_frame *top = &caller->track->frames[caller->track->depth - 1];
    uint8_t category = top->category;
    bool delivered = top->delivered;
    kp_record record;
    kprof_end(caller->thread, caller->track, flags, &record);
    return delivered && should_deliver(caller) ? deliver(caller, &record, category, Py_None, 0) : 0;
}

/* Returns how many spans are open inside the innermost one with this owner, or -1 if the track has
 * no span with this owner. */
static Py_ssize_t frames_inside(const kp_track *track, uint64_t owner) {
    for (uint32_t depth = track->depth; depth > 0; depth--)
        if (track->frames[depth - 1].owner == owner) return track->depth - depth;
    return -1;
}

/* Like frames_inside, for a frame with END flags in its owner token. It moves those to `flags`. */
static Py_ssize_t frames_inside_flagged(kp_track *track, uint64_t owner, uint8_t *flags) {
    for (uint32_t depth = track->depth; depth > 0; depth--) {
        kp_frame *frame = &track->frames[depth - 1];
        if ((frame->owner & OWNER_TOKEN_MASK) != owner) continue;
        *flags |= (uint8_t)(frame->owner >> OWNER_FLAGS_SHIFT);
        frame->owner = owner;
        return track->depth - depth;
    }
    return -1;
}

int close_span(uint64_t owner, uint8_t flags) {
    SavedError saved = {0};
    if (KP_UNLIKELY(PyErr_Occurred())) save_error(&saved);
    /* A listener may have opened spans or run a task, so look up the track again after each end. */
    Py_ssize_t inside;
    do {
        Caller *caller = current_caller();
        if (KP_UNLIKELY(!caller)) {
            save_error(&saved);
            break;
        }
        if (KP_UNLIKELY(caller->track->too_deep_spans)) { /* this span has no frame to end */
            caller->track->too_deep_spans--;
            break;
        }
        inside = frames_inside(caller->track, owner);
        if (KP_UNLIKELY(inside < 0)) inside = frames_inside_flagged(caller->track, owner, &flags);
        if (inside >= 0 && end_top(caller, inside ? KP_END_FORCED : flags) < 0) save_error(&saved);
    } while (inside > 0);
    if (!saved.type) return 0;
    PyErr_Restore(saved.type, saved.value, saved.traceback);
    return -1;
}

/* Begins a span, and delivers the begin. If a listener is interrupted, this ends the span again and
 * returns -1, since the caller will not. */
static inline int begin_span(Caller *caller, Span *span, uint64_t owner, uint8_t origin,
                             kp_record *record, PyObject *name_or_builder) {
    kp_frame frame = {.owner = owner, .callable_id = span->callable_id, .category = span->category};
    frame.origin = origin;
    frame.label = span_label(span);
    frame.delivered = should_deliver(caller);
    if (kprof_begin(caller->thread, caller->track, &frame, record) && frame.delivered &&
        deliver(caller, record, span->category, name_or_builder, span->dev_id) < 0)
        return close_span(owner, 0);
    return 0;
}

int open_span(Caller *caller, Span *span, uint64_t owner, uint8_t origin) {
    kp_field fields[2];
    kp_record record = {.fields = fields, .field_count = declared_fields(span, fields)};
    return begin_span(caller, span, owner, origin, &record, span->name);
}

/* The call whose begin this thread is delivering, if any. */
static _Thread_local const Call *beginning_call KP_FAST_TLS;

int open_call_span(Caller *caller, Span *span, uint64_t owner, const Call *call) {
    beginning_call = call;
    int result = open_span(caller, span, owner, call->origin);
    beginning_call = NULL;
    return result;
}

PyObject *current_call(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    const Call *call = beginning_call;
    if (!call) Py_RETURN_NONE;
    Py_ssize_t count = PyVectorcall_NARGS(call->count);
    Py_ssize_t first = call->origin == KP_BEGIN_HOOK && count;
    PyObject *args = PyTuple_New(count - first);
    PyObject *keywords = args ? PyDict_New() : NULL;
    for (Py_ssize_t i = first; keywords && i < count; i++)
        PyTuple_SET_ITEM(args, i - first, Py_NewRef(call->args[i]));
    for (Py_ssize_t i = 0; keywords && call->names && i < PyTuple_GET_SIZE(call->names); i++)
        if (PyDict_SetItem(keywords, PyTuple_GET_ITEM(call->names, i), call->args[count + i]) < 0)
            Py_CLEAR(keywords);
    PyObject *callable = first ? call->args[0] : call->callable;
    PyObject *result = keywords ? PyTuple_Pack(3, callable, args, keywords) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(keywords);
    return result;
}

int open_span_with(Caller *caller, Span *span, kp_record *record, PyObject *name_or_builder) {
    set_ever_opened(span);
    return begin_span(caller, span, span->owner, 0, record, name_or_builder);
}

static PyObject *span_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Span *self = (Span *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *name, *file = Py_None;
    self->bytes = self->flops = -1;
    if (!PyArg_ParseTuple(args, "bU|IOILLK", &self->category, &name, &self->dev_id, &file,
                          &self->line, &self->bytes, &self->flops, &self->callable_id)) {
        Py_DECREF(self);
        return NULL;
    }
    self->name = Py_NewRef(name);
    self->file = Py_NewRef(PyUnicode_Check(file) ? file : Py_None);
    self->owner = new_owner();
    return (PyObject *)self;
}

static Span *allocate_span(PyTypeObject *type) {
    Span *span = (Span *)type->tp_alloc(type, 0);
    if (span) span->file = Py_NewRef(Py_None);
    return span;
}

/* Returns a span that has no file and no label, and has never been opened. */
static Span *blank_span(PyTypeObject *type) {
#ifdef Py_GIL_DISABLED
    return allocate_span(type); /* each thread has its own heap, and a pool would be shared */
#else
    /* Creating and freeing a span is a fifth of the cost of a `with` block, so a small pool is
     * kept, and a span is reused once only the pool refers to it. */
    static Span *pool[8];
    for (size_t index = 0; index < Py_ARRAY_LENGTH(pool) && pool[index]; index++) {
        Span *unused = pool[index];
        if (Py_REFCNT(unused) != 1 || Py_TYPE(unused) != type) continue;
        unused->label = 0;
        unused->ever_opened = false;
        return (Span *)Py_NewRef(unused);
    }
    Span *span = allocate_span(type);
    if (!span) return NULL;
    /* Replace the pool's entries in rotation, since the program may keep some spans for ever. */
    static size_t next_index;
    Span *old = pool[next_index];
    pool[next_index] = (Span *)Py_NewRef(span);
    next_index = (next_index + 1) % Py_ARRAY_LENGTH(pool);
    Py_XDECREF(old);
    return span;
#endif
}

PyObject *span_like(Span *model, PyObject *name) {
    Span *self = blank_span(Py_TYPE(model));
    if (!self) return NULL;
    Py_XSETREF(self->name, Py_NewRef(name));
    self->category = model->category;
    self->dev_id = model->dev_id;
    self->bytes = self->flops = -1;
    self->owner = new_owner();
    return (PyObject *)self;
}

static void span_dealloc(Span *self) {
    Py_XDECREF(self->name);
    Py_XDECREF(self->file);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *span_enter(Span *self, PyObject *Py_UNUSED(unused)) {
    if (kp_watchers()) {
        Caller *caller = current_caller();
        if (!caller) return NULL;
        if (is_plain(self))
            kprof_begin_plain(caller->thread, caller->track, self->owner, self->callable_id,
                              span_label(self), self->category);
        else if (open_span(caller, self, self->owner, 0) < 0)
            return NULL;
        set_ever_opened(self);
    }
    Py_RETURN_NONE;
}

static PyObject *exit_span(Span *self, uint8_t flags) {
    if (self->ever_opened && close_span(self->owner, flags) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *span_exit(Span *self, PyObject *const *Py_UNUSED(args),
                           Py_ssize_t Py_UNUSED(count)) {
    return exit_span(self, 0);
}

static PyObject *span_exit_with_flags(Span *self, PyObject *flags) {
    long value = PyLong_AsLong(flags);
    return value == -1 && PyErr_Occurred() ? NULL : exit_span(self, (uint8_t)value);
}

static PyMethodDef span_methods[] = {
    {"__enter__", METHOD(span_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(span_exit), METH_FASTCALL, NULL},
    {"_exit_with_flags", METHOD(span_exit_with_flags), METH_O, NULL},
    {0},
};

static PyMemberDef span_members[] = {
    {"_category", T_UBYTE, offsetof(Span, category), READONLY, NULL},
    {"_name", T_OBJECT, offsetof(Span, name), READONLY, NULL},
    {"_dev_id", T_UINT, offsetof(Span, dev_id), READONLY, NULL},
    {"_file", T_OBJECT, offsetof(Span, file), READONLY, NULL},
    {"_line", T_UINT, offsetof(Span, line), READONLY, NULL},
    {"_bytes", T_LONGLONG, offsetof(Span, bytes), READONLY, NULL},
    {"_flops", T_LONGLONG, offsetof(Span, flops), READONLY, NULL},
    {0},
};

PyTypeObject SpanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kprof._native._engine.Span",
    .tp_basicsize = sizeof(Span),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = span_new,
    .tp_dealloc = (destructor)span_dealloc,
    .tp_methods = span_methods,
    .tp_members = span_members,
};

/* Returns a function's only argument, `name`, as a borrowed reference, or raises TypeError. */
static PyObject *name_argument(const char *function, PyObject *const *args, Py_ssize_t count,
                               PyObject *names) {
    Py_ssize_t keywords = names ? PyTuple_GET_SIZE(names) : 0;
    if (count + keywords != 1 ||
        (keywords && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "name")))
        return PyErr_Format(PyExc_TypeError, "%s() takes one argument: 'name'", function);
    if (!PyUnicode_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "kprof.%s needs a str for a name, not %R; use str()",
                            function, args[0]);
    return args[0];
}

PyObject *push_region(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                      PyObject *names) {
    PyObject *name = name_argument("push_region", args, count, names);
    Caller *caller = name ? current_caller() : NULL;
    if (!caller) return NULL;
    if (!kp_watchers()) {
        /* Count it, so that its pop is not reported as stray if a recording starts before then. */
        caller->track->unrecorded_pushes++;
        Py_RETURN_NONE;
    }
    kp_frame frame = {.category = KP_REGION, .label = caller_label(name, KP_REGION, 0)};
    frame.delivered = should_deliver(caller);
    kp_record record = {0};
    if (kprof_begin(caller->thread, caller->track, &frame, &record) && frame.delivered &&
        deliver(caller, &record, KP_REGION, name, 0) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyObject *pop_region(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Caller *caller = current_caller();
    if (!caller) return NULL;
    kp_track *track = caller->track;
    if (track->unrecorded_pushes) {
        track->unrecorded_pushes--;
    } else if (track->depth && !track->frames[track->depth - 1].owner) {
        if (end_top(caller, 0) < 0) return NULL;
    } else if (!kprof_pop_below_nvtx(caller->thread, track)) {
        PyObject *no_name = PyUnicode_New(0, 0);
        if (!no_name) return NULL;
        kp_record record = {.kind = KP_STRAY_POP, .label = caller_label(no_name, KP_REGION, 0)};
        Py_DECREF(no_name);
        record.upto = kp_live_epoch();
        kprof_emit(caller->thread, track, &record);
    }
    Py_RETURN_NONE;
}

PyObject *mark(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
               PyObject *names) {
    PyObject *name = name_argument("mark", args, count, names);
    if (!name) return NULL;
    if (!kp_watchers()) Py_RETURN_NONE;
    Caller *caller = current_caller();
    if (!caller) return NULL;
    kp_record record = {.kind = KP_MARK, .label = caller_label(name, KP_INSTANT, 0)};
    record.upto = kp_live_epoch();
    kprof_emit(caller->thread, caller->track, &record);
    if (should_deliver(caller) && deliver(caller, &record, KP_INSTANT, name, 0) < 0) return NULL;
    Py_RETURN_NONE;
}

PyObject *emit_section(PyObject *Py_UNUSED(module), PyObject *args) {
    kp_field fields[2] = {{KP_FIELD_SECTION, 0}, {KP_FIELD_STARTED, 0}};
    kp_record record = {.fields = fields};
    Span *span;
    unsigned long long section_id;
    long long started_ns = -1;
    if (!PyArg_ParseTuple(args, "bO!KII|L", &record.kind, &SpanType, &span, &section_id,
                          &record.after, &record.upto, &started_ns))
        return NULL;
    Caller *caller = current_caller();
    if (!caller) return NULL;
    fields[0].value = record.event_id = section_id;
    fields[1].value = (uint64_t)started_ns;
    record.field_count = started_ns < 0 ? 1 : 2;
    record.label = span_label(span);
    kprof_emit(caller->thread, caller->track, &record);
    if (should_deliver(caller) && deliver(caller, &record, span->category, span->name, 0) < 0)
        return NULL;
    return PyLong_FromLongLong(record.time_ns);
}
