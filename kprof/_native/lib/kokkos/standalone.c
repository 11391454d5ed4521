/* Recording a Kokkos program that has no Python in it. This is the C version of
 * `start_from_environment` in kprof/runtime/startup.py. */
#include "kokkos.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sampler.h"

#define MIN_SIZE_LIMIT (16 << 10)
#define DEFAULT_SIZE_LIMIT (UINT64_C(4) << 30)

static _Atomic uint32_t standalone_sinks; /* a bit for each sink that this file has opened */

/* Returns the bytes in a size such as 500M or 1.5GiB, or 0 if the text is not a size. It follows
 * `parse_size` in kprof/core/options.py: only kB, MB, GB and TB are decimal. */
static uint64_t parse_size(const char *text) {
    static const char units[] = "KMGT";
    double size = 0, digit_value = 1;
    while (isspace((uint8_t)*text)) text++;
    if (!isdigit((uint8_t)*text)) return 0;
    while (isdigit((uint8_t)*text)) size = size * 10 + (*text++ - '0');
    if (*text == '.') { /* strtod would use the decimal point of the program's locale */
        for (text++; isdigit((uint8_t)*text); text++) {
            digit_value /= 10;
            size += (*text - '0') * digit_value;
        }
    }
    while (isspace((uint8_t)*text)) text++;

    const char *unit = *text ? strchr(units, toupper((uint8_t)*text)) : NULL;
    if (unit) text++;
    bool has_i = unit && toupper((uint8_t)*text) == 'I';
    if (has_i) text++;
    bool has_b = toupper((uint8_t)*text) == 'B';
    if (has_b) text++;
    double base = has_b && !has_i ? 1000 : 1024;
    for (const char *power = units; unit && power <= unit; power++) size *= base;

    while (isspace((uint8_t)*text)) text++;
    if (*text) return 0;
    return size < 0x1p62 ? (uint64_t)size : UINT64_C(1) << 62;
}

static void emit_spans(int count) {
    for (int i = 0; i < count; i++) {
        uint64_t id;
        kokkosp_begin_parallel_for("calibration", 0, &id);
        kokkosp_end_parallel_for(id);
    }
}

/* Returns the overhead of one kernel's begin and end in nanoseconds, or -1 if it cannot be
 * measured. It is the median of several rounds, recorded to a temporary file. */
static int64_t calibrate(void) {
    enum { ROUNDS = 5, SPANS = 400 };
    char folder[KP_MAX_PATH], prefix[KP_MAX_PATH + 8];
    const char *scratch = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/kprof-XXXXXX", scratch && *scratch ? scratch : "/tmp");
    if (!mkdtemp(folder)) return -1;
    snprintf(prefix, sizeof prefix, "%s/spans", folder);
    int sink = kprof_sink_open(prefix, kp_text_of("{}"), 1 << 30, false);
    int64_t times[ROUNDS];
    /* Warm up: the first chunks are small, so spans cost more in them. */
    if (sink >= 0) emit_spans(10000);
    for (int round = 0; sink >= 0 && round < ROUNDS; round++) {
        int64_t start_ns = kp_system_ns(CLOCK_MONOTONIC);
        emit_spans(SPANS);
        int64_t elapsed_ns = kp_system_ns(CLOCK_MONOTONIC) - start_ns;
        int index = round; /* insertion sort */
        for (; index && times[index - 1] > elapsed_ns; index--) times[index] = times[index - 1];
        times[index] = elapsed_ns;
    }
    if (sink >= 0) kprof_sink_close(sink);
    DIR *listing = opendir(folder);
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    if (listing) closedir(listing);
    rmdir(folder);
    return sink < 0 ? -1 : times[ROUNDS / 2] / SPANS;
}

/* Writes a new recording's token: eight hexadecimal digits. */
static void make_token(char token[9]) {
    uint64_t nonce = (uint64_t)kp_system_ns(CLOCK_REALTIME) + kprof_state.pid;
    snprintf(token, 9, "%08x", (unsigned)(nonce * KP_HASH_FACTOR >> 32));
}

/* Starts writing samples to a sink, or writes in the trace why that is impossible. Without Python,
 * a sample has only the native frames and the open spans. */
static void start_sampler(int sink, unsigned rate) {
    const char *problem = kprof_sampler_start(sink, rate);
    kp_thread *thread = problem ? kp_current_thread() : NULL;
    if (thread)
        kp_write_metadata(thread, kp_text_of(KP_META_SAMPLER_PROBLEM), kp_text_of(problem), true);
}

/* Opens a sink in `folder`, or prints why it cannot. */
static void start_recording(const char *folder, uint64_t max_size, const kp_recording *recording,
                            bool worker, bool totals_only) {
    char prefix[KP_MAX_PATH], marker[KP_MAX_PATH];
    kp_sink_filters filters = {recording->only, recording->exclude, marker, totals_only};
    char *meta = kp_header_json(recording);
    int sink = !meta ? -ENOMEM : -ENAMETOOLONG;
    if (meta && kp_file_prefix(prefix, sizeof prefix, folder) &&
        kp_pause_marker(marker, sizeof marker, recording->trace))
        sink = kprof_sink_open_filtered(prefix, kp_text_of(meta), max_size, worker, &filters);
    free(meta);
    if (sink < 0) {
        KP_NOT_RECORDING("cannot write in %s: %s; choose another path", folder, strerror(-sink));
        return;
    }
    standalone_sinks |= 1u << sink;
    if (recording->rate) start_sampler(sink, recording->rate);
}

/* Returns the folder to write in: the launcher's staging folder if it exists and belongs to this
 * user, and otherwise the trace's. The staging folder is on the local disk of the launcher's host.
 * On another host, anyone could create something with that name. */
static const char *output_folder(const char *folder, const char *staging) {
    struct stat status;
    if (!staging || lstat(staging, &status) != 0) return folder;
    return S_ISDIR(status.st_mode) && status.st_uid == geteuid() ? staging : folder;
}

/* Reads " LENGTH:PATH" into `path`. Returns the text that follows, or NULL if it is malformed. */
static const char *read_path(const char *text, char path[KP_MAX_PATH]) {
    char *end;
    size_t size = strtoul(text, &end, 10);
    if (*end++ != ':' || size >= KP_MAX_PATH || size > strlen(end)) return NULL;
    snprintf(path, size + 1, "%s", end);
    return end + size;
}

/* One of the recordings of a Python parent process. */
typedef struct {
    unsigned long long max_size;
    long long claim;
    char token[64], folder[KP_MAX_PATH], staging[KP_MAX_PATH];
} parent_recording;

/* Reads " MAX_SIZE CLAIM TOKEN LENGTH:FOLDER LENGTH:STAGING_FOLDER". Returns the text that follows,
 * or NULL if the text does not start with that. */
static const char *read_recording(const char *text, parent_recording *out) {
    int consumed;
    if (sscanf(text, "%llu %lld %63s%n", &out->max_size, &out->claim, out->token, &consumed) != 3)
        return NULL;
    text = read_path(text + consumed, out->folder);
    return text ? read_path(text, out->staging) : NULL;
}

/* Returns the numbers that follow `keyword`, after a list of recordings. The text is empty if there
 * are none, as when the parent runs an older version of kprof. */
static const char *find_numbers(const char *list, const char *keyword, parent_recording *scratch) {
    for (const char *rest; (rest = read_recording(list, scratch));) list = rest;
    const char *found = strstr(list, keyword);
    return found ? found + strlen(keyword) : "";
}

/* Reads the next number from `*numbers`, and moves past it. Returns 0 if it is missing, or larger
 * than `limit`. */
static unsigned next_number(const char **numbers, unsigned limit) {
    char *end;
    unsigned long number = strtoul(*numbers, &end, 10);
    *numbers = end;
    return number <= limit ? (unsigned)number : 0;
}

/* Reads " LENGTH:PATTERNS" from `*text`, and moves past it. Returns a copy of the patterns, which
 * the caller must free, or NULL if there are none. */
static char *next_patterns(const char **text) {
    if (!*text) return NULL;
    char *end;
    size_t size = strtoul(*text, &end, 10);
    if (*end++ != ':' || size > strlen(end)) return NULL;
    *text = end + size;
    return strndup(end, size);
}

/* Joins the recordings of a Python parent process. `list` is the value of _KPROF_NATIVE, which
 * kprof/core/kokkos.py writes: "PAUSED RANK RANKS", the recordings, and then the words "rates" and
 * "totals", each with a number for each recording.
 * Returns whether the folder `output` is among the recordings. */
static bool join_parent(const char *list, const char *output, int64_t span_ns) {
    int paused, consumed;
    kp_job parent_job;
    kp_job job = kp_current_job();
    if (sscanf(list, "%d %lld %lld%n", &paused, &parent_job.rank, &parent_job.size, &consumed) != 3)
        return false;
    kprof_state.paused = paused;
    /* A process whose rank differs from its parent's is a rank of a job, and not a worker. */
    bool is_rank = job.rank >= 0 && job.size >= 0 && memcmp(&job, &parent_job, sizeof job);
    bool has_output = false;
    parent_recording parent;
    list += consumed;
    const char *rates = find_numbers(list, " rates", &parent);
    const char *totals_only = find_numbers(list, " totals", &parent);
    const char *patterns = getenv("_KPROF_NATIVE_PATTERNS");
    while ((list = read_recording(list, &parent))) {
        if (is_rank) make_token(parent.token);
        char *only = next_patterns(&patterns), *exclude = next_patterns(&patterns);
        unsigned rate = next_number(&rates, KP_MAX_RATE);
        kp_recording recording = {
            parent.claim, parent.token, span_ns, rate, parent.folder, only, exclude,
        };
        const char *folder = output_folder(parent.folder, parent.staging);
        start_recording(folder, parent.max_size, &recording, !is_rank, next_number(&totals_only, 1));
        free(only);
        free(exclude);
        has_output |= output && strcmp(output, parent.folder) == 0;
    }
    return has_output;
}

/* Returns the sampling rate that KPROF_RATE asks for, or -1 if it is not valid. */
static long long rate_from_environment(void) {
    const char *text = getenv("KPROF_RATE");
    long long rate = text && *text ? kp_env_number("KPROF_RATE") : KP_DEFAULT_RATE;
    return rate >= 1 && rate <= KP_MAX_RATE ? rate : -1;
}

/* Starts the recording that KPROF_OUTPUT asks for. */
static void start_output(const char *output, int64_t span_ns) {
    const char *limit = getenv("KPROF_MAX_SIZE");
    uint64_t max_size = limit && *limit ? parse_size(limit) : DEFAULT_SIZE_LIMIT;
    if (max_size < MIN_SIZE_LIMIT) {
        KP_NOT_RECORDING("KPROF_MAX_SIZE is '%s'; give 16K or more, written like 500M or 2GiB",
                         limit);
        return;
    }
    long long rate = kp_env_number("KPROF_LINES") == 1 ? rate_from_environment() : 0;
    if (rate < 0) {
        KP_NOT_RECORDING("KPROF_RATE is '%s'; give a whole number from 1 to %d",
                         getenv("KPROF_RATE"), KP_MAX_RATE);
        return;
    }
    bool launched = getenv("_KPROF_LAUNCHED") != NULL; /* by `kprof run` */
    char token[16];
    char *folder = kp_prepare_folder(output, launched);
    if (!folder) return;
    make_token(token);
    long long claim = launched ? kp_env_number("_KPROF_LAUNCHED") : kp_current_job().rank;
    if (kp_env_number("KPROF_START_PAUSED") == 1) kprof_state.paused = true;
    kp_recording recording = {
        claim, token, span_ns, (unsigned)rate, folder, getenv("KPROF_ONLY"), getenv("KPROF_EXCLUDE"),
    };
    start_recording(output_folder(folder, launched ? getenv("_KPROF_STAGE") : NULL), max_size,
                    &recording, false, kp_env_number("KPROF_TOTALS_ONLY") == 1);
    free(folder);
}

/* The files stay open, since the destructors of static Views, and other threads, may still emit. */
static void at_exit(void) { kp_standalone_end(KP_EXITED); }

void kp_standalone_start(void) {
    const char *output = getenv("KPROF_OUTPUT");
    const char *parent = getenv("_KPROF_NATIVE");
    if (output && !*output) output = NULL;
    /* An empty _KPROF_NATIVE means that the parent is not recording, which is not an error. */
    if (!output && !parent)
        KP_NOT_RECORDING("%s", "set KPROF_OUTPUT to a folder, or use `kprof run`");
    if (!output && !(parent && *parent)) return;
    int64_t span_ns = calibrate();
    bool joined_output = parent && join_parent(parent, output, span_ns);
    if (output && !joined_output) start_output(output, span_ns);
    atexit(at_exit);
}

void kp_standalone_end(uint32_t ending) {
    for (uint32_t remaining = standalone_sinks; remaining; remaining &= remaining - 1) {
        kprof_sampler_stop(__builtin_ctz(remaining));
        kprof_sink_set_ending(__builtin_ctz(remaining), ending);
    }
}

void kp_standalone_close(void) {
    kp_standalone_end(KP_STOPPED);
    uint32_t open_sinks = atomic_exchange(&standalone_sinks, 0);
    for (uint32_t remaining = open_sinks; remaining; remaining &= remaining - 1)
        kprof_sink_close(__builtin_ctz(remaining));
}
