/* The times of `kprof pause`, which the fold leaves out of spans as a reader would. This is the C
 * version of kprof/tracefile/fold/pause_times.py. */
#include "totals.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Returns the text of the log beside `marker`, for the caller to free, or NULL with errno set. */
static char *read_log(const char *marker) {
    const char *slash = strrchr(marker, '/'), *name = slash ? slash + 1 : marker;
    char path[4200];
    snprintf(path, sizeof path, "%.*spauses-%s.json", (int)(name - marker), marker,
             name + strnlen(name, strlen(KP_PAUSE_MARKER_PREFIX)));
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return NULL;
    struct stat status;
    char *text = fstat(fd, &status) == 0 ? calloc((size_t)status.st_size + 1, 1) : NULL;
    if (text && read(fd, text, (size_t)status.st_size) < 0) text[0] = '\0';
    close(fd);
    return text;
}

/* Sets the times from a log, whose JSON ends like this: "pauses": [[10, 20], [30, null]]} */
static void parse_log(kp_totals *totals, char *text, bool is_paused) {
    kp_pause_times *self = &totals->pauses;
    self->count = 0;
    text = strstr(text, "\"pauses\": [");
    while (text && (text = strpbrk(text, "0123456789"))) {
        int64_t start_ns = strtoll(text, &text, 10);
        text += strspn(text, ", ");
        bool is_open = *text == 'n';
        int64_t end_ns = is_open ? INT64_MAX : strtoll(text, &text, 10);
        if (is_open && !is_paused) break; /* it is left over from an earlier job */
        kp_pause *list = kp_grow_array(&totals->table, self->list, &self->capacity, self->count + 1,
                                       sizeof *list);
        if (!list) break;
        self->list = list;
        list[self->count++] = (kp_pause){start_ns, end_ns};
    }
    self->last_end_ns = self->count ? self->list[self->count - 1].end_ns : 0;
}

void kp_refresh_pauses(kp_totals *totals, const kp_file_header *header, const char *marker) {
    const char *flag =
        (const char *)header + header->header_size - sizeof(kp_usage) - KP_PAUSE_FLAG_SIZE;
    bool is_paused = __atomic_load_n((const uint32_t *)flag, __ATOMIC_ACQUIRE);
    uint32_t count =
        __atomic_load_n((const uint32_t *)(flag + KP_PAUSE_COUNT_OFFSET), __ATOMIC_ACQUIRE);
    kp_pause_times *self = &totals->pauses;
    if (!marker || !*marker || (self->is_current && count == self->read_at_count && !is_paused))
        return;
    int saved_errno = errno;
    char *text = read_log(marker);
    self->is_current = (text || errno == ENOENT) && !is_paused;
    self->read_at_count = count;
    if (text) parse_log(totals, text, is_paused);
    free(text);
    errno = saved_errno;
}

int64_t kp_paused_between(const kp_pause_times *self, int64_t start_ns, int64_t end_ns) {
    int64_t paused_ns = 0;
    for (uint32_t i = self->count; i-- && self->list[i].end_ns > start_ns;) {
        const kp_pause *each = &self->list[i];
        paused_ns += kp_max(kp_min(end_ns, each->end_ns) - kp_max(start_ns, each->start_ns), 0);
    }
    return paused_ns;
}
