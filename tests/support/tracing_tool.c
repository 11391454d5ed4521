/* A Kokkos tool that opens its output, PREFIXtrace-PID.json, as it starts, and fills it at the end.
 * The variable TRACING_PREFIX gives the prefix. If TRACING_SETTINGS names a file, that must exist. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static FILE *output;

void kokkosp_init_library(int sequence, uint64_t version, uint32_t devices, void *info) {
    const char *prefix = getenv("TRACING_PREFIX"), *settings = getenv("TRACING_SETTINGS");
    char path[4096];
    snprintf(path, sizeof path, "%strace-%d.json", prefix ? prefix : "", (int)getpid());
    output = fopen(path, "w");
    if (!output || (settings && access(settings, R_OK))) exit(4);
}

void kokkosp_push_profile_region(const char *name) { fprintf(output, "\"%s\"", name); }

void kokkosp_finalize_library(void) { fclose(output); }
