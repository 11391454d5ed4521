/* Kokkos's sections, which also serve NVTX's start/end ranges. They have the same rules and series
 * of ids as kprof/core/sections.py. */
#include "kokkos.h"

#include <stdlib.h>

enum { BUCKETS = 1024 };

typedef struct section {
    uint32_t id, label;
    uint32_t next_tool_id;    /* the next tool's id for this section */
    uint32_t announced_epoch; /* watchers up to this epoch have had the create event */
    uint32_t start_epoch;     /* 0 unless the section is running */
    int64_t started_ns;
    bool create_delivered, start_delivered; /* whether those events went to listeners */
    struct section *next;                   /* in its bucket of `sections` */
} section;

static section *sections[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken before kp_lock */

uint32_t kprof_next_section_id(void) {
    static _Atomic uint32_t last_id;
    return ++last_id;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }

static void release_lock(void) { pthread_mutex_unlock(&lock); }

/* A fork must take this lock before kp_lock. Fork handlers take locks in reverse order of
 * registration, so this is called at first use, after the library's constructors. */
static void register_fork_handlers(void) { pthread_atfork(take_lock, release_lock, release_lock); }

/* Returns the pointer that points to the section with this id, or the NULL that ends its bucket. */
static section **find_link(uint32_t id) {
    section **link = &sections[id % BUCKETS];
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

/* Writes a section's record and, if `may_deliver`, queues its event. Returns whether it was
 * queued. */
static bool emit(section *self, uint8_t kind, uint32_t after, uint32_t upto, bool may_deliver) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return false;
    kp_field fields[] = {{KP_FIELD_SECTION, self->id},
                         {KP_FIELD_STARTED, (uint64_t)self->started_ns}};
    kp_record record = {
        .kind = kind, .label = self->label, .after = after, .upto = upto, .event_id = self->id,
        .fields = fields, .field_count = kind == KP_SECTION_STOP ? 2 : 1,
    };
    kp_track *track = kp_native_track(thread);
    kprof_emit(thread, track, &record);
    if (kind == KP_SECTION_START) self->started_ns = record.time_ns;
    return may_deliver && kp_should_deliver(thread) && kp_queue_event(track, &record, KP_SECTION);
}

/* Sends the create event to the watchers that have not had it. Returns the current epoch, or 0 if
 * nothing is watching. */
static uint32_t announce(section *self) {
    uint32_t epoch = kp_watchers() ? kp_live_epoch() : 0;
    if (epoch > self->announced_epoch) {
        self->create_delivered |= emit(self, KP_SECTION_CREATE, self->announced_epoch, epoch, true);
        self->announced_epoch = epoch;
    }
    return epoch;
}

static void start(section *self) {
    if (self->start_epoch) return;
    self->start_epoch = announce(self);
    if (self->start_epoch)
        self->start_delivered =
            emit(self, KP_SECTION_START, 0, self->start_epoch, self->create_delivered);
}

static void stop(section *self) {
    if (self->start_epoch) emit(self, KP_SECTION_STOP, 0, self->start_epoch, self->start_delivered);
    self->start_epoch = 0;
}

static void destroy(section *self) {
    stop(self);
    if (self->announced_epoch)
        emit(self, KP_SECTION_DESTROY, 0, self->announced_epoch, self->create_delivered);
    *find_link(self->id) = self->next;
    free(self);
}

/* Calls `action`, if any, on the section with this id, and replaces `*id` with the next tool's id
 * for it. Returns whether the call should be forwarded to the next tool. */
static bool with_section(uint32_t *id, void (*action)(section *)) {
    if (kp_in_next_tool) return true;
    take_lock();
    section *self = *find_link(*id);
    bool found = self != NULL;
    if (found) *id = self->next_tool_id;
    if (found && action) action(self);
    release_lock();
    return found;
}

/* Creates a section, and returns its id. If memory ran out, no section has that id. */
static uint32_t create(uint32_t label, uint32_t next_tool_id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    section created = {.id = kprof_next_section_id(), .label = label, .next_tool_id = next_tool_id};
    section *self = label ? malloc(sizeof *self) : NULL;
    if (!self) return created.id;
    pthread_once(&once, register_fork_handlers);
    take_lock();
    created.next = sections[created.id % BUCKETS];
    sections[created.id % BUCKETS] = self;
    *self = created;
    announce(self);
    release_lock();
    return created.id;
}

uint32_t kp_section_begin(uint32_t label) {
    uint32_t id = create(label, 0);
    with_section(&(uint32_t){id}, start);
    return id;
}

void kp_section_end(uint32_t id) { with_section(&id, destroy); }

void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    *id = 0;
    KP_FORWARD(create_profile_section, (name, id));
    if (!kp_in_next_tool)
        *id = create(kp_cached_label_id(KP_SECTION, 0, kp_text_of(name), KP_NO_TEXT), *id);
}

void kokkosp_start_profile_section(uint32_t id) {
    uint32_t next_tool_id = id;
    if (kp_next_tool.start_profile_section && with_section(&next_tool_id, NULL))
        KP_FORWARD(start_profile_section, (next_tool_id));
    with_section(&id, start);
}

void kokkosp_stop_profile_section(uint32_t id) {
    if (with_section(&id, stop)) KP_FORWARD(stop_profile_section, (id));
}

void kokkosp_destroy_profile_section(uint32_t id) {
    if (with_section(&id, destroy)) KP_FORWARD(destroy_profile_section, (id));
}
