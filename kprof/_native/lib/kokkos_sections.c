/* Kokkos's sections. They follow the rules of kprof/core/sections.py, and share its ids. */
#include "kokkos.h"

#include <stdlib.h>

enum { BUCKETS = 1024 };

typedef struct section {
    uint32_t id, label, their_id; /* the last is the next tool's */
    uint32_t announced;           /* those who watched at this epoch have had the create event */
    uint32_t running;             /* the epoch of its start, or 0 */
    int64_t started_ns;
    bool heard, start_heard;
    struct section *next;
} section;

static section *sections[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken before kp_lock */

uint32_t kprof_next_section_id(void) {
    static _Atomic uint32_t last;
    return ++last;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }

static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* Not at load: a fork must take this lock first, so its handler must be the later one. */
static void guard_forks(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

static section **place_of(uint32_t id) {
    section **place = &sections[id % BUCKETS];
    while (*place && (*place)->id != id) place = &(*place)->next;
    return place;
}

/* Returns whether listeners were told, which they are only if they `may_hear`. */
static bool emit(section *self, uint8_t kind, uint32_t after, uint32_t upto, bool may_hear) {
    kp_thread *thread = kp_current_thread();
    if (!thread) return false;
    kp_field fields[] = {{KP_FIELD_SECTION, self->id}, {KP_FIELD_STARTED, (uint64_t)self->started_ns}};
    kp_record record = {
        .kind = kind, .label = self->label, .after = after, .upto = upto, .event_id = self->id,
        .fields = fields, .field_count = kind == KP_SECTION_STOP ? 2 : 1,
    };
    kp_track *track = kp_native_track(thread);
    kprof_emit(thread, track, &record);
    if (kind == KP_SECTION_START) self->started_ns = record.time_ns;
    return may_hear && kp_listeners_can_hear(thread) && kp_tell(track, &record, KP_SECTION);
}

static uint32_t announce(section *self) {
    uint32_t epoch = kp_watchers() ? kp_live_epoch() : 0;
    if (epoch > self->announced) {
        self->heard |= emit(self, KP_SECTION_CREATE, self->announced, epoch, true);
        self->announced = epoch;
    }
    return epoch;
}

static void start(section *self) {
    if (!self->running && (self->running = announce(self)))
        self->start_heard = emit(self, KP_SECTION_START, 0, self->running, self->heard);
}

static void stop(section *self) {
    if (self->running) emit(self, KP_SECTION_STOP, 0, self->running, self->start_heard);
    self->running = 0;
}

static void destroy(section *self) {
    stop(self);
    if (self->announced) emit(self, KP_SECTION_DESTROY, 0, self->announced, self->heard);
    *place_of(self->id) = self->next;
    free(self);
}

/* Acts on a section, and turns `id` into the next tool's. Returns whether that tool is to know. */
static bool act(uint32_t *id, void (*action)(section *)) {
    if (kp_in_next_tool) return true;
    take_lock();
    section *self = *place_of(*id);
    bool found = self;
    if (found) *id = self->their_id;
    if (found && action) action(self);
    drop_lock();
    return found;
}

void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *id = 0;
    KP_PASS_ON(create_profile_section, (name, id));
    if (kp_in_next_tool) return;
    section made = {.their_id = *id, .label = kp_recent_label(KP_SECTION, 0, kp_text_of(name), KP_NO_TEXT)};
    section *self = made.label ? malloc(sizeof *self) : NULL;
    *id = made.id = kprof_next_section_id();
    if (!self) return;
    pthread_once(&once, guard_forks);
    take_lock();
    made.next = sections[made.id % BUCKETS];
    *(sections[made.id % BUCKETS] = self) = made;
    announce(self);
    drop_lock();
}

void kokkosp_start_profile_section(uint32_t id) {
    uint32_t theirs = id;
    if (kp_next_tool.start_profile_section && act(&theirs, NULL))
        KP_PASS_ON(start_profile_section, (theirs));
    act(&id, start);
}

void kokkosp_stop_profile_section(uint32_t id) {
    if (act(&id, stop)) KP_PASS_ON(stop_profile_section, (id));
}

void kokkosp_destroy_profile_section(uint32_t id) {
    if (act(&id, destroy)) KP_PASS_ON(destroy_profile_section, (id));
}
