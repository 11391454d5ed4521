/* libkprof as an NVTX injection library: pushed ranges become regions, start/end ranges become
 * sections, and marks become marks. Each library that uses NVTX has its own copy of it, which loads
 * the file in NVTX_INJECTION64_PATH at its first call. None of this needs Python or the GIL.
 *
 * The structures and numbers here are those of NVTX 3's binary interface. */
#include "kokkos/kokkos.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <wchar.h>

/* The handle of a domain or of a registered string is a label, so it stays valid for ever, and a
 * name has one handle in all libraries. The default domain is NULL. */
typedef const kp_label *handle;

enum { MESSAGE_CHARS = 1, MESSAGE_WIDE_CHARS = 2, MESSAGE_REGISTERED = 3 };

/* nvtxEventAttributes_t. kprof uses only the message. */
typedef struct {
    uint16_t version, size;
    uint32_t category, color_type, color, payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const void *message;
} attributes;

/* A range that a thread has pushed and not yet popped. */
struct kp_nvtx_range {
    handle domain;
    uint64_t owner; /* of its frame, or 0 if it got none */
};

/* What a push or a pop returns when no tool is attached, so the program sees no difference. */
enum { NO_PUSH_POP_TRACKING = -2 };
enum { MAX_NAME_BYTES = 2048 }; /* of a name that is joined to its domain's, or converted */

/* Set in a frame's owner token. No token of Python, Kokkos or compiled code has both bits. */
#define OWNER_BITS (UINT64_C(3) << 62)
/* Set in a start/end range's id, so that a wrong id cannot end a section of Kokkos's. */
#define RANGE_ID_BIT (UINT64_C(1) << 32)
#define SOURCE_FILE ((kp_text){KP_NVTX_FILE, sizeof KP_NVTX_FILE - 1})

/* Names */

/* Writes a wide string as UTF-8, in at most `capacity` bytes. Returns the number written. */
static size_t put_wide(char *out, size_t capacity, const wchar_t *text) {
    size_t size = 0;
    for (; *text && size + 4 <= capacity; text++)
        size += kprof_put_utf8(out + size, (uint32_t)*text <= 0x10FFFF ? (uint32_t)*text : 0xFFFD);
    return size;
}

/* Returns the label for a message of this `type`, or NULL if memory ran out. Its name is
 * "DOMAIN:MESSAGE", or only the message in the default domain. */
static handle label_of(uint8_t category, handle domain, int type, const void *message) {
    if (message && type == MESSAGE_REGISTERED) { /* its name has the domain's already */
        handle string = message;
        return category == KP_REGION ? string
                                     : kp_cached_label(category, 0, string->name, SOURCE_FILE);
    }
    bool is_wide = message && type == MESSAGE_WIDE_CHARS && *(const wchar_t *)message;
    kp_text text = kp_text_of(type == MESSAGE_CHARS ? message : NULL);
    if (!text.size) text = kp_text_of("(unnamed)");
    if (!domain && !is_wide) return kp_cached_label(category, 0, text, SOURCE_FILE);

    char name[MAX_NAME_BYTES];
    size_t size = 0;
    if (domain) {
        size = kp_text_clip(domain->name, sizeof name / 2).size;
        memcpy(name, domain->name.bytes, size);
        name[size++] = ':';
    }
    if (is_wide) {
        size += put_wide(name + size, sizeof name - size, message);
    } else {
        text = kp_text_clip(text, sizeof name - size);
        memcpy(name + size, text.bytes, text.size);
        size += text.size;
    }
    return kp_cached_label(category, 0, (kp_text){name, size}, SOURCE_FILE);
}

static uint32_t label_id_of(uint8_t category, handle domain, const attributes *event) {
    bool has_message = event && event->size >= sizeof *event;
    handle label = has_message ? label_of(category, domain, event->message_type, event->message)
                               : label_of(category, domain, 0, NULL);
    return label ? label->id : 0;
}

static handle register_string(handle domain, const char *text) {
    return label_of(KP_REGION, domain, MESSAGE_CHARS, text);
}

static handle register_wide_string(handle domain, const wchar_t *text) {
    return label_of(KP_REGION, domain, MESSAGE_WIDE_CHARS, text);
}

static handle create_domain(const char *name) { return register_string(NULL, name); }

static handle create_wide_domain(const wchar_t *name) { return register_wide_string(NULL, name); }

/* Events. Each keeps `errno`, since programs call NVTX between a system call and its check. */

/* Returns the calling thread's state, or NULL if the call comes from a listener or from the next
 * Kokkos tool. Those, such as `--tool nvtx`, only repeat events that kprof has already. */
static kp_thread *program_thread(void) {
    kp_thread *thread = kp_in_next_tool ? NULL : kp_current_thread();
    return thread && !thread->muted ? thread : NULL;
}

/* NVTX's stacks belong to threads, so a pushed range never goes on a task's track. */
static kp_track *track_of(kp_thread *thread) {
    return thread->in_loop ? &thread->loop_track : &thread->track;
}

static bool is_range(const kp_frame *frame) { return (frame->owner & OWNER_BITS) == OWNER_BITS; }

/* Begins a region with the label, owner and origin of `frame`. Returns whether it got a frame. */
static bool begin_region(kp_thread *thread, kp_track *track, kp_frame frame) {
    uint64_t owner = frame.owner;
    /* A begin with no owner is recorded as a push, which the program may forget to pop. */
    if (is_range(&frame)) frame.owner = 0;
    frame.delivered = false;
    kp_record record = {0};
    if (!kp_begin(thread, track, &frame, &record)) {
        track->unrecorded_pushes--; /* undo the count: its pop finds no frame, and is ignored */
        return false;
    }
    kp_frame *top = &track->frames[track->depth - 1];
    top->owner = owner;
    if (kp_should_deliver(thread)) top->delivered = kp_queue_event(track, &record, KP_REGION);
    return true;
}

/* Ends the region at this depth, counted from 1. Each domain has its own stack, so regions that
 * began later may still be open. They are ended first, and continue afterwards as the same call. */
static void end_region_at(kp_thread *thread, kp_track *track, uint32_t depth) {
    uint32_t inside = track->depth - depth, continued = 0;
    kp_frame *saved = inside ? malloc(inside * sizeof *saved) : NULL;
    while (track->depth > depth) {
        const kp_frame *top = &track->frames[track->depth - 1];
        bool continues = saved && top->category == KP_REGION && top->label;
        if (continues) saved[continued++] = *top;
        kp_native_end(thread, track, continues ? KP_END_CONTINUED : KP_END_FORCED);
    }
    kp_native_end(thread, track, 0);
    while (continued) begin_region(thread, track, saved[--continued]);
    free(saved);
}

/* Ends the region with this owner, unless the span around it has ended it already. */
static void end_region(kp_thread *thread, kp_track *track, uint64_t owner) {
    uint32_t depth = track->depth;
    while (depth && track->frames[depth - 1].owner != owner) depth--;
    if (depth) end_region_at(thread, track, depth);
}

bool kprof_pop_below_nvtx(kp_thread *thread, kp_track *track) {
    uint32_t depth = track->depth;
    for (; depth && is_range(&track->frames[depth - 1]); depth--) {
        uint64_t *unrecorded = &track->frames[depth - 1].unrecorded_pushes_below;
        if (*unrecorded) { /* the latest push got no frame */
            --*unrecorded;
            return true;
        }
    }
    if (!depth || track->frames[depth - 1].owner) return false;
    end_region_at(thread, track, depth);
    return true;
}

/* Makes room for one more pushed range. Returns false if memory ran out. */
static bool reserve_range(kp_thread *thread) {
    if (thread->nvtx_depth < thread->nvtx_capacity) return true;
    size_t capacity = thread->nvtx_capacity ? 2 * thread->nvtx_capacity : 16;
    struct kp_nvtx_range *ranges = realloc(thread->nvtx_ranges, capacity * sizeof *ranges);
    if (!ranges) return false;
    thread->nvtx_ranges = ranges;
    thread->nvtx_capacity = capacity;
    return true;
}

static int domain_push(handle domain, const attributes *event) {
    int saved_errno = errno;
    kp_thread *thread = program_thread();
    if (thread && reserve_range(thread)) {
        kp_frame frame = {.category = KP_REGION, .origin = KP_BEGIN_NATIVE};
        frame.owner = OWNER_BITS | ++thread->last_token;
        if (kp_watchers()) frame.label = label_id_of(KP_REGION, domain, event);
        bool has_frame = frame.label && begin_region(thread, track_of(thread), frame);
        thread->nvtx_ranges[thread->nvtx_depth++] =
            (struct kp_nvtx_range){domain, has_frame ? frame.owner : 0};
    }
    errno = saved_errno;
    return NO_PUSH_POP_TRACKING;
}

/* Ends the thread's latest range in this domain. If it has none, records a stray pop. */
static void pop_range(kp_thread *thread, handle domain) {
    struct kp_nvtx_range *ranges = thread->nvtx_ranges;
    size_t depth = thread->nvtx_depth;
    while (depth && ranges[depth - 1].domain != domain) depth--;
    if (depth) {
        uint64_t owner = ranges[depth - 1].owner;
        for (; depth < thread->nvtx_depth; depth++) ranges[depth - 1] = ranges[depth];
        thread->nvtx_depth--;
        if (owner) end_region(thread, track_of(thread), owner);
    } else if (kp_watchers()) {
        kp_record record = {.kind = KP_STRAY_POP, .upto = kp_live_epoch()};
        record.label = kp_cached_label_id(KP_REGION, 0, KP_NO_TEXT, SOURCE_FILE);
        kprof_emit(thread, track_of(thread), &record);
    }
}

static int domain_pop(handle domain) {
    int saved_errno = errno;
    kp_thread *thread = program_thread();
    if (thread) pop_range(thread, domain);
    errno = saved_errno;
    return NO_PUSH_POP_TRACKING;
}

static uint64_t domain_start(handle domain, const attributes *event) {
    int saved_errno = errno;
    bool is_recorded = kp_watchers() && program_thread();
    uint32_t section = is_recorded ? kp_section_begin(label_id_of(KP_SECTION, domain, event)) : 0;
    errno = saved_errno;
    return RANGE_ID_BIT | section;
}

static void domain_end(handle domain, uint64_t id) {
    (void)domain; /* ids are unique across domains */
    int saved_errno = errno;
    if (id >> 32 == RANGE_ID_BIT >> 32) kp_section_end((uint32_t)id);
    errno = saved_errno;
}

static void domain_mark(handle domain, const attributes *event) {
    int saved_errno = errno;
    kp_thread *thread = kp_watchers() ? program_thread() : NULL;
    if (thread) kp_native_mark(thread, label_id_of(KP_INSTANT, domain, event));
    errno = saved_errno;
}

/* The forms for the default domain, which take attributes, a string or a wide string. */

#define WITH_MESSAGE(type, text) \
    (&(attributes){.size = sizeof(attributes), .message_type = type, .message = text})
#define WITH_CHARS(text) WITH_MESSAGE(MESSAGE_CHARS, text)
#define WITH_WIDE_CHARS(text) WITH_MESSAGE(MESSAGE_WIDE_CHARS, text)

static void mark(const attributes *event) { domain_mark(NULL, event); }
static void mark_chars(const char *text) { mark(WITH_CHARS(text)); }
static void mark_wide(const wchar_t *text) { mark(WITH_WIDE_CHARS(text)); }
static uint64_t start(const attributes *event) { return domain_start(NULL, event); }
static uint64_t start_chars(const char *text) { return start(WITH_CHARS(text)); }
static uint64_t start_wide(const wchar_t *text) { return start(WITH_WIDE_CHARS(text)); }
static void end(uint64_t id) { domain_end(NULL, id); }
static int push(const attributes *event) { return domain_push(NULL, event); }
static int push_chars(const char *text) { return push(WITH_CHARS(text)); }
static int push_wide(const wchar_t *text) { return push(WITH_WIDE_CHARS(text)); }
static int pop(void) { return domain_pop(NULL); }

/* Attaching */

typedef void (*function)(void);
typedef const void *get_export_table(uint32_t id);

/* NvtxExportTableCallbacks. `get_module` gives a module's table of pointers to its functions. */
typedef struct {
    size_t size;
    int (*get_module)(int module, function ***table, unsigned *size);
} callbacks;

enum { EXPORT_TABLE_CALLBACKS = 1, MODULE_CORE = 1, MODULE_CORE2 = 5 };

/* Each function's module, and its index in that module's table. The others stay no-ops. */
static const struct {
    int module;
    unsigned index;
    function implementation;
} FUNCTIONS[] = {
    {MODULE_CORE, 1, (function)mark},
    {MODULE_CORE, 2, (function)mark_chars},
    {MODULE_CORE, 3, (function)mark_wide},
    {MODULE_CORE, 4, (function)start},
    {MODULE_CORE, 5, (function)start_chars},
    {MODULE_CORE, 6, (function)start_wide},
    {MODULE_CORE, 7, (function)end},
    {MODULE_CORE, 8, (function)push},
    {MODULE_CORE, 9, (function)push_chars},
    {MODULE_CORE, 10, (function)push_wide},
    {MODULE_CORE, 11, (function)pop},
    {MODULE_CORE2, 1, (function)domain_mark},
    {MODULE_CORE2, 2, (function)domain_start},
    {MODULE_CORE2, 3, (function)domain_end},
    {MODULE_CORE2, 4, (function)domain_push},
    {MODULE_CORE2, 5, (function)domain_pop},
    {MODULE_CORE2, 10, (function)register_string},
    {MODULE_CORE2, 11, (function)register_wide_string},
    {MODULE_CORE2, 12, (function)create_domain},
    {MODULE_CORE2, 13, (function)create_wide_domain},
};

KP_API int InitializeInjectionNvtx2(get_export_table *get_table);

/* NVTX calls this once for each copy of itself. Returns 0 if kprof cannot attach. */
int InitializeInjectionNvtx2(get_export_table *get_table) {
    /* A preloaded tool needs no variable, and NVTX would have chosen it if kprof had set none. */
    int (*other_tool)(get_export_table *) =
        (int (*)(get_export_table *))dlsym(RTLD_DEFAULT, "InitializeInjectionNvtx2Preinject");
    if (other_tool) return other_tool(get_table);
    dlerror(); /* clears the lookup's error, which the program could take for its own */

    const callbacks *nvtx = get_table(EXPORT_TABLE_CALLBACKS);
    if (!nvtx || nvtx->size < sizeof *nvtx) return 0;
    int saved_errno = errno;
    kp_start_unless_python();
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++) {
        function **table;
        unsigned size, index = FUNCTIONS[i].index;
        if (nvtx->get_module(FUNCTIONS[i].module, &table, &size) && index < size && table[index])
            *table[index] = FUNCTIONS[i].implementation;
    }
    errno = saved_errno;
    return 1;
}
