/* A trace's folder, for a process with no Python: the twin of `prepare` in tracefile/folder.py. */
#include "kokkos.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static bool matches(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, 0)) patterns++;
    return *patterns;
}

static DIR *make_and_open(const char *given) {
    char path[KP_LONGEST_PATH];
    snprintf(path, sizeof path, "%s", given);
    for (char *end = path + strlen(path); end > path + 1 && end[-1] == '/';) *--end = '\0';
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? opendir(path) : NULL;
}

char *kp_prepare_folder(const char *given, bool launched) {
    static const char *const proofs[] = {"[!.]*.kpt", "run.json", "run-[0-9]*.json", "local-*.json", NULL};
    static const char *const passing[] = {
        ".", "..", "*.kpt.new", "*.json.new", ".DS_Store", ".calibration-*", ".gathering-*",
        ".job-*", ".reported-*", NULL,
    };
    DIR *listing = make_and_open(given);
    if (!listing) {
        KP_NOT_RECORDING("cannot create %s: %s; choose another path", given, strerror(errno));
        return NULL;
    }
    bool is_trace = launched, has_others = false;
    for (struct dirent *entry; !is_trace && (entry = readdir(listing));) {
        is_trace = matches(entry->d_name, proofs);
        has_others |= !matches(entry->d_name, passing);
    }
    closedir(listing);
    if (has_others && !is_trace) {
        KP_NOT_RECORDING("%s has other files and is not a trace; choose another path", given);
        return NULL;
    }
    if (is_trace && !launched && kp_own_job().rank < 0)
        fprintf(stderr, "kprof: %s holds an earlier run, and this one is added to it\n", given);
    return realpath(given, NULL);
}
