/* Describing a process with no Python in it: its rank, its host, and the JSON for its file header.
 * This is the C version of kprof/tracefile/directory/host.py and of the header that
 * kprof/core/sinks.py builds. */
#include "kokkos.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

long long kp_env_number(const char *variable) {
    const char *text = getenv(variable);
    size_t digits = text ? strspn(text, "0123456789") : 0;
    /* Up to 18 digits always fit in a long long. */
    return digits && digits < 19 && !text[digits] ? atoll(text) : -1;
}

/* Whether SLURM_PROCID is a rank. Slurm also sets it, to 0, for a batch script, which is not one of
 * several tasks. Step ids from 0xFFFFFFF0 up are special, and include the batch script's. */
static bool is_slurm_task(void) {
    long long step = kp_env_number("SLURM_STEP_ID");
    return !getenv("SLURM_JOB_ID") || (step >= 0 && step < 0xFFFFFFF0);
}

kp_job kp_current_job(void) {
    /* In order of priority: the variable for the rank, and one or two for the number of ranks. */
    static const char *const launchers[][3] = {
        {"RANK", "WORLD_SIZE"}, /* only under torchrun, which starts the program itself */
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"},
        {"RANK", "WORLD_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
    };
    size_t first = getenv("TORCHELASTIC_RUN_ID") ? 0 : 1;
    size_t count = sizeof launchers / sizeof *launchers;
    if (!is_slurm_task()) count--; /* Slurm's entry is the last */
    for (size_t i = first; i < count; i++) {
        kp_job job = {kp_env_number(launchers[i][0]), kp_env_number(launchers[i][1])};
        if (job.size <= 0) job.size = launchers[i][2] ? kp_env_number(launchers[i][2]) : -1;
        if (job.rank >= 0) return job;
    }
    return (kp_job){-1, -1};
}

bool kp_file_prefix(char *prefix, size_t size, const char *folder) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    struct utsname system = {0};
    uname(&system);
    char *host = system.nodename;
    for (char *cursor = host; *cursor; cursor++)
        if (!strchr(allowed, *cursor) || (cursor == host && *cursor == '.')) *cursor = '_';
    return (size_t)snprintf(prefix, size, "%s/%s", folder, *host ? host : "host") < size;
}

bool kp_pause_marker(char *path, size_t size, const char *trace) {
    char host[sizeof(struct utsname)];
    kp_file_prefix(host, sizeof host, "");
    return (size_t)snprintf(path, size, "%s/" KP_PAUSE_MARKER_PREFIX "%s", trace, host + 1) < size;
}

/* Returns the length of the multi-byte UTF-8 sequence at `bytes`, or 0 if it is not valid. */
static size_t utf8_length(const uint8_t *bytes) {
    static const uint32_t min_code_point[] = {0, 0, 0x80, 0x800, 0x10000};
    if (bytes[0] < 0xC0 || bytes[0] >= 0xF8) return 0;
    size_t size = bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : 2;
    uint32_t code_point = bytes[0] & (0x7Fu >> size);
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xC0) != 0x80) return 0;
        code_point = code_point << 6 | (bytes[i] & 0x3F);
    }
    return code_point >= min_code_point[size] && code_point <= 0x10FFFF ? size : 0;
}

/* Writes a JSON string. A byte that is not valid UTF-8 becomes a lone surrogate, as it does in
 * Python's sys.argv. */
static void put_string(FILE *out, const char *string) {
    fputc('"', out);
    for (const uint8_t *cursor = (const uint8_t *)string; *cursor;) {
        size_t size; /* of the next character, or 0 if its first byte must be escaped */
        if (*cursor >= 0x80) size = utf8_length(cursor);
        else size = *cursor < ' ' || *cursor == '"' || *cursor == '\\' ? 0 : 1;
        if (size) fwrite(cursor, 1, size, out);
        else fprintf(out, "\\u%04x", *cursor < 0x80 ? *cursor : 0xDC00 + *cursor);
        cursor += size ? size : 1;
    }
    fputc('"', out);
}

/* Writes a member of a JSON object, after a comma. A negative number becomes null. */
static void put_number(FILE *out, const char *key, long long number) {
    if (number < 0) fprintf(out, ", \"%s\": null", key);
    else fprintf(out, ", \"%s\": %lld", key, number);
}

/* Writes a member whose value is the list of the lines in `patterns`, if there are any. */
static void put_patterns(FILE *out, const char *key, const char *patterns) {
    char *copy = patterns ? strdup(patterns) : NULL, *rest;
    int count = 0;
    for (char *line = copy; copy && (line = strtok_r(count ? NULL : copy, "\n", &rest)); count++) {
        if (count) fputs(", ", out);
        else fprintf(out, ", \"%s\": [", key);
        put_string(out, line);
    }
    if (count) fputc(']', out);
    free(copy);
}

static void put_command(FILE *out) {
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *argument = NULL;
    size_t size = 0;
    fputs(", \"command\": [", out);
    for (int count = 0; file && getdelim(&argument, &size, '\0', file) > 0; count++) {
        if (count) fputs(", ", out);
        put_string(out, argument);
    }
    fputc(']', out);
    free(argument);
    if (file) fclose(file);
}

/* Writes the boot id and the time namespace. Processes that agree on both share one clock. */
static void put_clock_domain(FILE *out) {
    char domain[128] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file && fscanf(file, "%63s", domain) == 1) {
        char *end = domain + strlen(domain);
        if (readlink("/proc/self/ns/time", end + 1, 62) > 0) *end = ' ';
    }
    if (file) fclose(file);
    fputs(", \"clock_domain\": ", out);
    put_string(out, domain);
}

char *kp_header_json(const kp_recording *recording) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out) return NULL;
    struct utsname system = {0};
    uname(&system);
    fputs("{\"engine\": \"c\", \"native\": true, \"memory\": false, \"host\": ", out);
    put_string(out, system.nodename);
    fputs(", \"token\": ", out);
    put_string(out, recording->token);
    put_number(out, "rank", kp_current_job().rank);
    put_number(out, "ranks", kp_current_job().size);
    put_number(out, "claim", recording->claim);
    fprintf(out, ", \"lines\": %s, \"sample\": false", recording->rate ? "true" : "false");
    fputs(", \"pausable\": true", out);
    put_patterns(out, "only", recording->only);
    put_patterns(out, "exclude", recording->exclude);
    put_command(out);
    if (kp_next_tool_path) { /* so that `kprof run --tool` does not replay these events to it */
        fputs(", \"next_tool\": ", out);
        put_string(out, kp_next_tool_path);
    }
    fprintf(out, ", \"clock\": \"%s\"", kprof_clock_name());
    put_clock_domain(out);
    if (recording->span_ns >= 0) { /* the other origins are Python's, and so never occur here */
        fputs(", \"span_ns\": {\"block\": 0, \"call\": 0, \"hook\": 0", out);
        put_number(out, "native", recording->span_ns);
        fputc('}', out);
    }
#ifdef KPROF_VERSION
    fputs(", \"versions\": {\"kprof\": \"" KPROF_VERSION "\"}", out);
#endif
    fputc('}', out);
    if (fclose(out) == 0) return text;
    free(text);
    return NULL;
}
