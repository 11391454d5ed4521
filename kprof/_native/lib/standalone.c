/* Recording a program that has no Python in it: the twin of `start_from_environment`. */
#include "kokkos.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SMALLEST_SIZE = 16 << 10 };

static _Atomic uint32_t own_sinks;

/* As `parse_size` in kprof/core/sizes.py. Returns 0 for what is no size. */
static uint64_t parse_size(const char *text) {
    static const char units[] = "KMGT";
    double size = 0, step = 1;
    while (isspace((uint8_t)*text)) text++;
    if (!isdigit((uint8_t)*text)) return 0;
    while (isdigit((uint8_t)*text)) size = size * 10 + (*text++ - '0');
    if (*text == '.') /* not strtod, which heeds the program's locale */
        while (isdigit((uint8_t)*++text)) size += (*text - '0') * (step /= 10);
    while (isspace((uint8_t)*text)) text++;
    const char *unit = *text ? strchr(units, toupper((uint8_t)*text)) : NULL;
    bool binary = unit && toupper((uint8_t)*++text) == 'I';
    text += binary;
    bool bytes = toupper((uint8_t)*text) == 'B';
    text += bytes;
    for (const char *at = units; unit && at <= unit; at++) size *= bytes && !binary ? 1000 : 1024;
    while (isspace((uint8_t)*text)) text++;
    return *text ? 0 : size < 0x1p62 ? (uint64_t)size : UINT64_C(1) << 62;
}

static void time_spans(int count) {
    for (int i = 0; i < count; i++) {
        uint64_t id;
        kokkosp_begin_parallel_for("calibration", 0, &id);
        kokkosp_end_parallel_for(id);
    }
}

/* What a kernel's two events cost, timed in a file of their own; or -1. */
static int64_t calibrate(void) {
    enum { ROUNDS = 5, SPANS = 400 };
    char folder[KP_LONGEST_PATH], prefix[KP_LONGEST_PATH + 8];
    const char *scratch = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/kprof-XXXXXX", scratch && *scratch ? scratch : "/tmp");
    if (!mkdtemp(folder)) return -1;
    snprintf(prefix, sizeof prefix, "%s/spans", folder);
    int sink = kprof_sink_open(prefix, kp_text_of("{}"), 1 << 30, false);
    int64_t times[ROUNDS];
    if (sink >= 0) time_spans(10000); /* past the first chunks, which are small and so cost more */
    for (int round = 0; sink >= 0 && round < ROUNDS; round++) {
        int64_t start_ns = kp_system_ns(CLOCK_MONOTONIC);
        time_spans(SPANS);
        int64_t took = kp_system_ns(CLOCK_MONOTONIC) - start_ns;
        int at = round;
        for (; at && times[at - 1] > took; at--) times[at] = times[at - 1];
        times[at] = took;
    }
    if (sink >= 0) kprof_sink_close(sink);
    DIR *listing = opendir(folder);
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    if (listing) closedir(listing);
    rmdir(folder);
    return sink < 0 ? -1 : times[ROUNDS / 2] / SPANS;
}

static void make_token(char token[9]) {
    uint64_t nonce = (uint64_t)kp_system_ns(CLOCK_REALTIME) + kprof_state.pid;
    snprintf(token, 9, "%08x", (unsigned)(nonce * KP_HASH_FACTOR >> 32));
}

static void start(const char *folder, uint64_t max_size, const kp_recording *recording, bool worker) {
    char prefix[KP_LONGEST_PATH];
    char *meta = kp_describe(recording);
    int sink = !meta ? -ENOMEM : -ENAMETOOLONG;
    if (meta && kp_file_prefix(prefix, sizeof prefix, folder))
        sink = kprof_sink_open(prefix, kp_text_of(meta), max_size, worker);
    free(meta);
    if (sink >= 0) own_sinks |= 1u << sink;
    else KP_NOT_RECORDING("cannot write in %s: %s; choose another path", folder, strerror(-sink));
}

/* A launcher's stage, on its host's own disk, is out of reach on other hosts.
 * There, anybody could make something of that name. */
static const char *place_of(const char *folder, const char *stage) {
    struct stat found;
    if (!stage || lstat(stage, &found) != 0) return folder;
    return S_ISDIR(found.st_mode) && found.st_uid == geteuid() ? stage : folder;
}

/* Reads " SIZE:PATH". Returns what follows it, or NULL. */
static const char *read_path(const char *text, char path[KP_LONGEST_PATH]) {
    char *end;
    size_t size = strtoul(text, &end, 10);
    if (*end++ != ':' || size >= KP_LONGEST_PATH || size > strlen(end)) return NULL;
    snprintf(path, size + 1, "%s", end);
    return end + size;
}

/* Joins the recordings of a Python parent, as `pass_on` in kprof/core/kokkos.py lists them.
 * Returns whether `output` is one of them. */
static bool join(const char *list, const char *output, int64_t span_ns) {
    int paused, used;
    kp_job theirs, ours = kp_own_job();
    if (sscanf(list, "%d %lld %lld%n", &paused, &theirs.rank, &theirs.size, &used) != 3) return false;
    kprof_state.paused = paused;
    bool is_rank = ours.rank >= 0 && ours.size >= 0 && memcmp(&ours, &theirs, sizeof ours);
    bool has_output = false;
    unsigned long long max_size;
    char token[64], folder[KP_LONGEST_PATH], stage[KP_LONGEST_PATH];
    kp_recording recording = {.token = token, .span_ns = span_ns};
    for (list += used; sscanf(list, "%llu %lld %63s%n", &max_size, &recording.claim, token, &used) == 3;) {
        if (!(list = read_path(list + used, folder)) || !(list = read_path(list, stage))) break;
        if (is_rank) make_token(token);
        start(place_of(folder, stage), max_size, &recording, !is_rank);
        has_output |= output && strcmp(output, folder) == 0;
    }
    return has_output;
}

static void start_output(const char *output, int64_t span_ns) {
    const char *limit = getenv("KPROF_MAX_SIZE");
    uint64_t max_size = limit && *limit ? parse_size(limit) : UINT64_C(4) << 30;
    if (max_size < SMALLEST_SIZE) {
        KP_NOT_RECORDING("KPROF_MAX_SIZE is '%s'; give 16K or more, written like 500M or 2GiB", limit);
        return;
    }
    bool launched = getenv("_KPROF_LAUNCHED");
    char token[16], *folder = kp_prepare_folder(output, launched);
    if (!folder) return;
    make_token(token);
    long long claim = launched ? kp_number_in("_KPROF_LAUNCHED") : kp_own_job().rank;
    if (kp_number_in("KPROF_START_PAUSED") == 1) kprof_state.paused = true;
    start(place_of(folder, launched ? getenv("_KPROF_STAGE") : NULL), max_size,
          &(kp_recording){claim, token, span_ns}, false);
    free(folder);
}

/* The files stay open: static Views and other threads may emit yet. */
static void at_exit(void) { kp_standalone_end(KP_EXITED); }

void kp_standalone_start(void) {
    const char *output = getenv("KPROF_OUTPUT"), *parent = getenv("_KPROF_NATIVE");
    if (output && !*output) output = NULL;
    if (!output && !parent) KP_NOT_RECORDING("%s", "set KPROF_OUTPUT to a folder, or use `kprof run`");
    if (!output && !(parent && *parent)) return;
    int64_t span_ns = calibrate();
    if (!(parent && join(parent, output, span_ns)) && output) start_output(output, span_ns);
    atexit(at_exit);
}

void kp_standalone_end(uint32_t ending) {
    for (uint32_t left = own_sinks; left; left &= left - 1)
        kprof_sink_set_ending(__builtin_ctz(left), ending);
}

void kp_standalone_close(void) {
    kp_standalone_end(KP_STOPPED);
    for (uint32_t left = atomic_exchange(&own_sinks, 0); left; left &= left - 1)
        kprof_sink_close(__builtin_ctz(left));
}
