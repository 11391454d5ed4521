/* Spans as Python sees them: the context manager, pushed regions, marks and sections. */
#include "engine.h"

uint64_t last_owner;

/* Moves the current exception into `pending`; an earlier one becomes its context. */
static void set_aside(Pending *pending) {
    Pending earlier = *pending;
    PyErr_Fetch(&pending->type, &pending->value, &pending->traceback);
    if (!earlier.type) return;
    PyErr_NormalizeException(&earlier.type, &earlier.value, &earlier.traceback);
    PyErr_NormalizeException(&pending->type, &pending->value, &pending->traceback);
    if (earlier.traceback) PyException_SetTraceback(earlier.value, earlier.traceback);
    if (pending->value != earlier.value) PyException_SetContext(pending->value, earlier.value);
    else Py_DECREF(earlier.value);
    Py_DECREF(earlier.type);
    Py_XDECREF(earlier.traceback);
}

static int end_top(Here *here, uint8_t flags) {
    const kp_frame *top = &here->track->frames[here->track->depth - 1];
    uint8_t category = top->category;
    bool heard = top->heard;
    kp_record record;
    kprof_end(here->thread, here->track, flags, &record);
    return heard && listeners_can_hear(here) ? deliver(here, &record, category, Py_None, 0) : 0;
}

/* How many frames are open inside the owner's innermost one, or -1 if it has none here. */
static Py_ssize_t frames_inside(const kp_track *track, uint64_t owner) {
    for (uint32_t depth = track->depth; depth > 0; depth--)
        if (track->frames[depth - 1].owner == owner) return track->depth - depth;
    return -1;
}

int close_span(uint64_t owner, uint8_t flags) {
    Pending pending = {0};
    if (KP_UNLIKELY(PyErr_Occurred())) set_aside(&pending);
    /* A listener may have opened spans or run a task, so look afresh after each end. */
    for (Py_ssize_t inside = 1; inside > 0;) {
        Here *here = find_here();
        if (KP_UNLIKELY(!here)) {
            set_aside(&pending);
            break;
        }
        if (KP_UNLIKELY(here->track->overflow)) {
            here->track->overflow--;
            break;
        }
        inside = frames_inside(here->track, owner);
        if (inside >= 0 && end_top(here, inside ? KP_END_FORCED : flags) < 0) set_aside(&pending);
    }
    if (!pending.type) return 0;
    PyErr_Restore(pending.type, pending.value, pending.traceback);
    return -1;
}

static inline int begin_span(Here *here, Span *span, uint64_t owner, uint8_t origin,
                             kp_record *record, PyObject *told) {
    kp_frame frame = {.owner = owner, .subject = span->subject, .category = span->category};
    frame.origin = origin;
    frame.label = span_label(span);
    frame.heard = listeners_can_hear(here);
    if (kprof_begin(here->thread, here->track, &frame, record) && frame.heard &&
        deliver(here, record, span->category, told, span->dev_id) < 0)
        return close_span(owner, 0);
    return 0;
}

int open_span(Here *here, Span *span, uint64_t owner, uint8_t origin) {
    kp_field fields[2];
    kp_record record = {.fields = fields, .field_count = declared_fields(span, fields)};
    return begin_span(here, span, owner, origin, &record, span->name);
}

int open_span_with(Here *here, Span *span, kp_record *record, PyObject *told) {
    span->ever_opened = true;
    return begin_span(here, span, span->owner, 0, record, told);
}

static PyObject *span_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Span *self = (Span *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *name, *file = Py_None;
    self->bytes = self->flops = -1;
    if (!PyArg_ParseTuple(args, "bU|IOILLK", &self->category, &name, &self->dev_id, &file,
                          &self->line, &self->bytes, &self->flops, &self->subject)) {
        Py_DECREF(self);
        return NULL;
    }
    self->name = Py_NewRef(name);
    self->file = Py_NewRef(PyUnicode_Check(file) ? file : Py_None);
    self->owner = new_owner();
    return (PyObject *)self;
}

/* Making and freeing a span is a fifth of a `with` block's cost, so those let go are used again. */
static Span *spare_span(PyTypeObject *type) {
    static Span *kept[8];
    for (size_t at = 0; at < Py_ARRAY_LENGTH(kept) && kept[at]; at++)
        if (Py_REFCNT(kept[at]) == 1 && Py_TYPE(kept[at]) == type) return (Span *)Py_NewRef(kept[at]);
    Span *span = (Span *)type->tp_alloc(type, 0);
    if (!span) return NULL;
    span->file = Py_NewRef(Py_None);
    /* In turn, since the program may hold on to some for good. */
    static size_t next;
    Span *old = kept[next];
    kept[next] = (Span *)Py_NewRef(span);
    next = (next + 1) % Py_ARRAY_LENGTH(kept);
    Py_XDECREF(old);
    return span;
}

PyObject *span_like(Span *model, PyObject *name) {
    Span *self = spare_span(Py_TYPE(model));
    if (!self) return NULL;
    Py_XSETREF(self->name, Py_NewRef(name));
    self->label = 0;
    self->ever_opened = false;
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
        Here *here = find_here();
        if (!here) return NULL;
        if (is_plain(self))
            kprof_begin_plain(here->thread, here->track, self->owner, self->subject, span_label(self), self->category);
        else if (open_span(here, self, self->owner, 0) < 0)
            return NULL;
        self->ever_opened = true;
    }
    Py_RETURN_NONE;
}

static PyObject *leave(Span *self, uint8_t flags) {
    if (self->ever_opened && close_span(self->owner, flags) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *span_exit(Span *self, PyObject *const *Py_UNUSED(args),
                           Py_ssize_t Py_UNUSED(count)) {
    return leave(self, 0);
}

static PyObject *span_leave(Span *self, PyObject *flags) {
    long value = PyLong_AsLong(flags);
    return value == -1 && PyErr_Occurred() ? NULL : leave(self, (uint8_t)value);
}

static PyMethodDef span_methods[] = {
    {"__enter__", METHOD(span_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(span_exit), METH_FASTCALL, NULL},
    {"_leave", METHOD(span_leave), METH_O, NULL},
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
    Here *here = name ? find_here() : NULL;
    if (!here) return NULL;
    if (!kp_watchers()) {
        here->track->silent++; /* so that its pop is no stray, should recording start meanwhile */
        Py_RETURN_NONE;
    }
    kp_frame frame = {.category = KP_REGION, .label = caller_label(name, KP_REGION, 0)};
    frame.heard = listeners_can_hear(here);
    kp_record record = {0};
    if (kprof_begin(here->thread, here->track, &frame, &record) && frame.heard &&
        deliver(here, &record, KP_REGION, name, 0) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyObject *pop_region(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Here *here = find_here();
    if (!here) return NULL;
    kp_track *track = here->track;
    if (track->silent) {
        track->silent--;
    } else if (track->depth && !track->frames[track->depth - 1].owner) {
        if (end_top(here, 0) < 0) return NULL;
    } else {
        PyObject *no_name = PyUnicode_New(0, 0);
        if (!no_name) return NULL;
        kp_record record = {.kind = KP_STRAY_POP, .label = caller_label(no_name, KP_REGION, 0)};
        Py_DECREF(no_name);
        record.upto = kp_live_epoch();
        kprof_emit(here->thread, track, &record);
    }
    Py_RETURN_NONE;
}

PyObject *mark(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
               PyObject *names) {
    PyObject *name = name_argument("mark", args, count, names);
    if (!name) return NULL;
    if (!kp_watchers()) Py_RETURN_NONE;
    Here *here = find_here();
    if (!here) return NULL;
    kp_record record = {.kind = KP_MARK, .label = caller_label(name, KP_INSTANT, 0)};
    record.upto = kp_live_epoch();
    kprof_emit(here->thread, here->track, &record);
    if (listeners_can_hear(here) && deliver(here, &record, KP_INSTANT, name, 0) < 0) return NULL;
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
    Here *here = find_here();
    if (!here) return NULL;
    fields[0].value = record.event_id = section_id;
    fields[1].value = (uint64_t)started_ns;
    record.field_count = started_ns < 0 ? 1 : 2;
    record.label = span_label(span);
    kprof_emit(here->thread, here->track, &record);
    if (listeners_can_hear(here) && deliver(here, &record, span->category, span->name, 0) < 0)
        return NULL;
    return PyLong_FromLongLong(record.time_ns);
}
