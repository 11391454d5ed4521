/* Recording a program that has no Python in it: the twin of `start_from_environment`. */
#include "kokkos.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096, SMALLEST_SIZE = 16 << 10 };

static _Atomic uint32_t own_sinks;

#define NOT_RECORDING(format, ...) fprintf(stderr, "kprof: not recording: " format "\n", __VA_ARGS__)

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
    char folder[LONGEST_PATH], prefix[LONGEST_PATH + 8];
    snprintf(folder, sizeof folder, "%s/kprof-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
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

static void start(const char *folder, uint64_t max_size, const kp_recording *recording, bool worker) {
    char prefix[LONGEST_PATH];
    char *meta = kp_describe(recording);
    int sink = !meta ? -ENOMEM : -ENAMETOOLONG;
    if (meta && kp_file_prefix(prefix, sizeof prefix, folder))
        sink = kprof_sink_open(prefix, kp_text_of(meta), max_size, worker);
    free(meta);
    if (sink >= 0) own_sinks |= 1u << sink;
    else NOT_RECORDING("cannot write in %s: %s; choose another path", folder, strerror(-sink));
}

/* Makes the folder, and refuses one that is not a trace. Returns its whole path, or NULL. */
static char *prepare(const char *given, bool launched) {
    char path[LONGEST_PATH];
    snprintf(path, sizeof path, "%s", given);
    for (char *end = path + strlen(path); end > path + 1 && end[-1] == '/';) *--end = '\0';
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    DIR *listing = mkdir(path, 0700) == 0 || errno == EEXIST ? opendir(path) : NULL;
    if (!listing) {
        NOT_RECORDING("cannot create %s: %s; choose another path", given, strerror(errno));
        return NULL;
    }
    bool has_files = false, is_trace = launched, has_others = false;
    for (struct dirent *entry; !is_trace && (entry = readdir(listing));) {
        const char *name = entry->d_name;
        has_files = !fnmatch("*.kpt", name, FNM_PERIOD);
        is_trace = has_files || !strcmp(name, "run.json") || !fnmatch("run-[0-9]*.json", name, 0);
        has_others |= strcmp(name, ".") && strcmp(name, "..") && fnmatch("*.kpt.new", name, 0) &&
                      fnmatch(".calibration-*", name, 0) && strcmp(name, ".DS_Store");
    }
    closedir(listing);
    if (has_others && !is_trace) {
        NOT_RECORDING("%s has other files and is not a trace; choose another path", given);
        return NULL;
    }
    if (is_trace && !launched && kp_rank() < 0)
        fprintf(stderr, "kprof: %s holds an earlier run, and this one is added to it\n", given);
    return realpath(path, NULL);
}

/* Joins the recordings of a Python parent, which `_describe_plainly` in kprof/core/kokkos.py
 * lists. Returns whether `output` is one of them. */
static bool join(const char *list, const char *output, int64_t span_ns) {
    bool has_output = false;
    unsigned long long max_size;
    char token[64], folder[LONGEST_PATH];
    kp_recording recording = {.token = token, .span_ns = span_ns};
    size_t size;
    for (int used; sscanf(list, "%llu %lld %63s %zu%n", &max_size, &recording.claim, token, &size,
                          &used) == 4 && size < sizeof folder && size < strlen(list + used);
         list += used + 1 + size) {
        snprintf(folder, size + 1, "%s", list + used + 1);
        start(folder, max_size, &recording, true);
        has_output |= output && strcmp(output, folder) == 0;
    }
    return has_output;
}

static void start_output(const char *output, int64_t span_ns) {
    const char *limit = getenv("KPROF_MAX_SIZE");
    uint64_t max_size = limit && *limit ? parse_size(limit) : UINT64_C(4) << 30;
    if (max_size < SMALLEST_SIZE) {
        NOT_RECORDING("KPROF_MAX_SIZE is '%s'; give 16K or more, written like 500M or 2GiB", limit);
        return;
    }
    bool launched = getenv("_KPROF_LAUNCHED");
    char token[16], *folder = prepare(output, launched);
    if (!folder) return;
    uint64_t nonce = (uint64_t)kp_system_ns(CLOCK_REALTIME) + kprof_state.pid;
    snprintf(token, sizeof token, "%08x", (unsigned)(nonce * KP_HASH_FACTOR >> 32));
    kp_recording recording = {launched ? kp_number_in("_KPROF_LAUNCHED") : kp_rank(), token, span_ns};
    if (kp_number_in("KPROF_START_PAUSED") == 1) kprof_state.paused = true;
    start(folder, max_size, &recording, false);
    free(folder);
}

/* The files stay open: static Views and other threads may emit yet. */
static void at_exit(void) { kp_standalone_end(KP_EXITED); }

void kp_standalone_start(void) {
    const char *output = getenv("KPROF_OUTPUT"), *parent = getenv("_KPROF_NATIVE");
    if (output && !*output) output = NULL;
    if (!output && !parent) NOT_RECORDING("%s", "set KPROF_OUTPUT to a folder, or use `kprof run`");
    if (!output && !(parent && *parent)) return;
    int64_t span_ns = calibrate();
    bool joins = parent && *parent;
    if (joins) kprof_state.paused = *parent == '1';
    if (!(joins && join(parent + 1, output, span_ns)) && output) start_output(output, span_ns);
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
