/* Pausing a sink from outside the process. kprof/tracefile/pauses.py describes the protocol, and
 * kprof/core/pyengine/gate.py is the Python version.
 *
 * No thread waits for the command. An event reads the pause flag in the mapped header, and the first
 * event that finds it changed starts a new epoch. A sink takes no record whose epoch was during one
 * of its pauses, so it gets a span's end exactly if it got the begin. Other watchers carry on. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pause.h"
#include "selection.h"

enum { MARKER_CHECK_PERIOD_NS = 1000000 };

/* The epochs of one pause. It is never freed, so any thread can read it without a lock. */
typedef struct interval {
    uint32_t first_epoch;
    _Atomic uint32_t end_epoch; /* the first after the pause; UINT32_MAX until there is one */
    struct interval *earlier;
} interval;

typedef struct {
    /* A second mapping of the header's page that has the flag. Another thread may be about to read
     * it when the sink closes, so it is then replaced by an empty page, and never unmapped. */
    char *page;
    const volatile uint32_t *_Atomic flag; /* in `page`; NULL while the sink has no file */
    char *marker;
    _Atomic int64_t next_marker_check_ns;
    interval *_Atomic latest;
} sink_pauses;

const uint32_t kp_always_clear = 0;
static const uint32_t always_set = 1;
_Atomic uint32_t kp_only_sink_since = UINT32_MAX;
static _Atomic uint32_t paused_sinks;
static sink_pauses pauses[KP_MAX_SINKS];

void kp_pause_update(void) {
    uint32_t open = kp_watchers() & KP_WATCH_SINKS;
    bool is_usual = open == 1 && !paused_sinks; /* one recording, which is running */
    uint32_t since = kp_sink_since[0];
    const interval *latest = pauses[0].latest;
    if (latest && latest->end_epoch > since) since = latest->end_epoch;
    kp_only_sink_since = is_usual ? since : UINT32_MAX;

    const volatile uint32_t *flag = is_usual ? pauses[0].flag : open ? NULL : &kp_always_clear;
    kprof_state.pause_flag = flag && !kprof_state.paused ? flag : &always_set;
}

/* The caller holds kp_lock. */
static void set_paused(int index, bool paused) {
    sink_pauses *self = &pauses[index];
    if ((paused_sinks >> index & 1) == paused) return;
    uint32_t next_epoch = kprof_state.epoch + 1;
    if (paused) {
        interval *pause = malloc(sizeof *pause);
        if (!pause) return;
        *pause = (interval){next_epoch, UINT32_MAX, self->latest};
        self->latest = pause;
        kp_filtering_sinks |= 1u << index;
    } else {
        self->latest->end_epoch = next_epoch;
    }
    paused_sinks ^= 1u << index;
    kp_pause_update();
    kprof_state.epoch = next_epoch; /* last, so that a span with this epoch finds all of the above */
}

bool kp_was_paused(int index, uint32_t epoch) {
    const interval *pause = pauses[index].latest;
    while (pause && epoch < pause->first_epoch) pause = pause->earlier;
    return pause && epoch < pause->end_epoch;
}

/* Whether the marker exists, and lists a process that still does. Signal 0 sends nothing. */
static bool marker_says_paused(const char *marker) {
    char pids[4096];
    int saved_errno = errno;
    int fd = marker ? open(marker, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK) : -1;
    ssize_t size = fd < 0 ? 0 : read(fd, pids, sizeof pids - 1);
    if (fd >= 0) close(fd);
    pids[size > 0 ? size : 0] = '\0';
    bool is_paused = false;
    char *rest = pids;
    for (long pid; !is_paused && (pid = strtol(rest, &rest, 10)) > 0 && pid <= INT32_MAX;)
        is_paused = kill((pid_t)pid, 0) == 0;
    errno = saved_errno;
    return is_paused;
}

/* Pauses or resumes a sink, as its header asks, or its marker if it has no file. */
static void follow_request(int index) {
    sink_pauses *self = &pauses[index];
    pthread_mutex_lock(&kp_lock);
    if (kp_sink_since[index])
        set_paused(index, self->flag ? kp_read_flag(self->flag) : marker_says_paused(self->marker));
    pthread_mutex_unlock(&kp_lock);
}

static void follow_flags(void) {
    for (uint32_t open = kp_watchers() & KP_WATCH_SINKS; open; open &= open - 1) {
        int index = __builtin_ctz(open);
        const volatile uint32_t *flag = pauses[index].flag;
        if (flag && !kp_read_flag(flag) != !(paused_sinks >> index & 1)) follow_request(index);
    }
}

/* A worker has no file until its first event. Until then, it looks for the marker now and then. */
static void follow_markers(void) {
    for (uint32_t open = kp_watchers() & KP_WATCH_SINKS; open; open &= open - 1) {
        int index = __builtin_ctz(open);
        if (pauses[index].flag) continue;
        int64_t now_ns = kp_system_ns(CLOCK_MONOTONIC);
        if (now_ns < pauses[index].next_marker_check_ns) continue;
        follow_request(index);
        pauses[index].next_marker_check_ns = now_ns + MARKER_CHECK_PERIOD_NS;
    }
}

void kp_follow_pause_requests(void) {
    follow_flags();
    follow_markers();
}

uint32_t kp_sample_epoch(void) {
    uint32_t watchers = kp_watchers(), paused = paused_sinks;
    for (uint32_t open = watchers & KP_WATCH_SINKS; open; open &= open - 1) {
        const volatile uint32_t *flag = pauses[__builtin_ctz(open)].flag;
        if (flag && kp_read_flag(flag)) paused |= 1u << __builtin_ctz(open);
    }
    bool all_are_paused = paused && !(watchers & ~paused);
    return kprof_state.paused || all_are_paused ? 0 : kprof_state.epoch;
}

uint32_t kprof_epoch_unless_paused(void) {
    if (kprof_state.paused) return 0;
    kp_follow_pause_requests();
    return kp_sample_epoch();
}

bool kp_pause_open(int index, const char *marker) {
    pauses[index].next_marker_check_ns = 0;
    return !marker || (pauses[index].marker = strdup(marker));
}

const char *kp_pause_marker_of(int index) { return pauses[index].marker; }

/* Maps a page of a file, or an empty page if `fd` is -1, in place of the sink's last one. */
static bool map_page(sink_pauses *self, int fd, size_t offset) {
    int flags = (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (self->page ? MAP_FIXED : 0);
    size_t size = (size_t)sysconf(_SC_PAGESIZE);
    char *page = mmap(self->page, size, PROT_READ, flags, fd, (off_t)offset);
    if (page != MAP_FAILED) self->page = page;
    return page != MAP_FAILED;
}

void kp_pause_watch_file(int index, int fd, kp_file_header *header) {
    sink_pauses *self = &pauses[index];
    size_t offset = header->header_size - sizeof(kp_usage) - KP_PAUSE_FLAG_SIZE;
    /* The commands change the marker first, and then the files that they find. They may have missed
     * this one, and a resume may come at any moment, so check again after setting the flag. */
    if (marker_says_paused(self->marker)) {
        _Atomic uint32_t *flag = (_Atomic uint32_t *)((char *)header + offset);
        *flag = 1;
        if (!marker_says_paused(self->marker)) *flag = 0;
    }
    size_t offset_in_page = offset % (size_t)sysconf(_SC_PAGESIZE);
    if (map_page(self, fd, offset - offset_in_page))
        self->flag = (const volatile uint32_t *)(self->page + offset_in_page);
    kp_pause_update();
}

void kp_pause_forget_file(int index) {
    sink_pauses *self = &pauses[index];
    self->next_marker_check_ns = 0;
    if (!self->flag) return;
    self->flag = NULL;
    kp_pause_update();
    map_page(self, -1, 0);
}

void kp_pause_close(int index) {
    set_paused(index, false);
    free(pauses[index].marker);
    pauses[index].marker = NULL;
    kp_pause_update();
}
