/* What a header says of a process with no Python: the twin of kprof/tracefile/origin.py. */
#include "kokkos.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

long long kp_number_in(const char *variable) {
    const char *text = getenv(variable);
    size_t digits = text ? strspn(text, "0123456789") : 0;
    return digits && digits < 19 && !text[digits] ? atoll(text) : -1;
}

/* Slurm calls a batch script task 0 too, though no other task runs beside it. */
static bool is_slurm_task(void) {
    long long step = kp_number_in("SLURM_STEP_ID");
    return !getenv("SLURM_JOB_ID") || (step >= 0 && step < 0xFFFFFFF0);
}

kp_job kp_own_job(void) {
    static const char *const launchers[][3] = {
        {"RANK", "WORLD_SIZE"}, /* only under torchrun, which starts the program itself */
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"},
        {"RANK", "WORLD_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
    };
    size_t count = sizeof launchers / sizeof *launchers - !is_slurm_task();
    for (size_t i = !getenv("TORCHELASTIC_RUN_ID"); i < count; i++) {
        kp_job job = {kp_number_in(launchers[i][0]), kp_number_in(launchers[i][1])};
        if (job.size <= 0) job.size = launchers[i][2] ? kp_number_in(launchers[i][2]) : -1;
        if (job.rank >= 0) return job;
    }
    return (kp_job){-1, -1};
}

bool kp_file_prefix(char *prefix, size_t size, const char *folder) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    struct utsname system = {0};
    uname(&system);
    char *host = system.nodename;
    for (char *at = host; *at; at++)
        if (!strchr(plain, *at) || (at == host && *at == '.')) *at = '_';
    return (size_t)snprintf(prefix, size, "%s/%s", folder, *host ? host : "host") < size;
}

/* The length of the UTF-8 sequence at `bytes`, or 0 if there is no valid one. */
static size_t sequence_at(const uint8_t *bytes) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    size_t size = bytes[0] >= 0xF8 ? 0 : bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : bytes[0] >= 0xC0 ? 2 : 0;
    uint32_t point = bytes[0] & 0x7Fu >> size;
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xC0) != 0x80) return 0;
        point = point << 6 | (bytes[i] & 0x3F);
    }
    return point >= least[size] && point <= 0x10FFFF ? size : 0;
}

/* A byte that is not UTF-8 becomes a lone surrogate, as it does in Python's own arguments. */
static void put_string(FILE *out, const char *string) {
    fputc('"', out);
    for (const uint8_t *at = (const uint8_t *)string; *at;) {
        size_t size = *at < 0x80 ? *at >= ' ' && *at != '"' && *at != '\\' : sequence_at(at);
        if (size) fwrite(at, 1, size, out);
        else fprintf(out, "\\u%04x", *at < 0x80 ? *at : 0xDC00 + *at);
        at += size ? size : 1;
    }
    fputc('"', out);
}

static void put_number(FILE *out, const char *key, long long number) {
    if (number < 0) fprintf(out, ", \"%s\": null", key);
    else fprintf(out, ", \"%s\": %lld", key, number);
}

static void put_command(FILE *out) {
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *word = NULL;
    size_t size = 0;
    fputs(", \"command\": [", out);
    for (int count = 0; file && getdelim(&word, &size, '\0', file) > 0; count++) {
        if (count) fputs(", ", out);
        put_string(out, word);
    }
    fputc(']', out);
    free(word);
    if (file) fclose(file);
}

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

char *kp_describe(const kp_recording *recording) {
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
    put_number(out, "rank", kp_own_job().rank);
    put_number(out, "ranks", kp_own_job().size);
    put_number(out, "claim", recording->claim);
    put_command(out);
    if (kp_next_tool_path) { /* so that `kprof run --tool` does not replay this process to it */
        fputs(", \"next_tool\": ", out);
        put_string(out, kp_next_tool_path);
    }
    fprintf(out, ", \"clock\": \"%s\"", kprof_clock_name());
    put_clock_domain(out);
    if (recording->span_ns >= 0) { /* the other origins are Python's, and never occur here */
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
