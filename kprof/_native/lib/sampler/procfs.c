/* What /proc says about this process's threads. No file stays open between calls: where the
 * collector shares the program's descriptors, the program could close it and reuse its number. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Reads one of a thread's files as a string. Returns false if the thread has ended. */
static bool read_thread_file(pid_t id, const char *name, char *text, size_t capacity) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", (int)id, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t size = read(file, text, capacity - 1);
    close(file);
    if (size > 0) text[size] = '\0';
    return size > 0;
}

char kp_scheduler_state(pid_t id) {
    char text[128];
    if (!read_thread_file(id, "stat", text, sizeof text)) return 'X';
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] ? name_end[2] : 'X';
}

/* While a thread is in `sigwait`, /proc shows the signals that it waits for as unblocked. */
static bool is_in_sigwait(pid_t id) {
    char text[16];
    return read_thread_file(id, "syscall", text, sizeof text) && atoi(text) == SYS_rt_sigtimedwait;
}

bool kp_blocks_signal(pid_t id) {
    static const char field[] = "\nSigBlk:";
    char text[8192];
    if (!read_thread_file(id, "status", text, sizeof text)) return false;
    const char *line = strstr(text, field);
    if (line && strtoull(line + strlen(field), NULL, 16) >> (KP_SAMPLE_SIGNAL - 1) & 1) return true;
    return strstr(text, "\nState:\tS") && is_in_sigwait(id);
}

int64_t kp_run_queue_ns(pid_t id) {
    char text[128];
    if (!read_thread_file(id, "schedstat", text, sizeof text)) return 0;
    const char *second_field = strchr(text, ' ');
    return second_field ? strtoll(second_field, NULL, 10) : 0;
}

unsigned kp_thread_count(void) {
    struct stat folder; /* it has two links, and one more for each thread */
    if (stat("/proc/self/task", &folder) != 0 || folder.st_nlink < 2) return 0;
    return (unsigned)folder.st_nlink - 2;
}

#endif
