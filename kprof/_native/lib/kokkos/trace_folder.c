/* Preparing a trace's folder in a process with no Python. This is the C version of the checks in
 * kprof/tracefile/directory/folder.py. */
#include "kokkos.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Whether a name matches any of a NULL-terminated list of glob patterns. */
static bool matches(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, 0)) patterns++;
    return *patterns != NULL;
}

/* Creates a private folder and any missing parents, and opens it. Returns NULL on failure. */
static DIR *create_and_open(const char *given) {
    char path[KP_MAX_PATH];
    snprintf(path, sizeof path, "%s", given);
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') path[--length] = '\0';
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? opendir(path) : NULL;
}

char *kp_prepare_folder(const char *given, bool launched) {
    /* A folder with any of these files is a trace. */
    static const char *const trace_files[] = {
        "[!.]*.kpt", "run.json", "run-[0-9]*.json", "local-*.json", NULL,
    };
    /* Temporary files, and others that say nothing about what the folder is for. */
    static const char *const ignored_files[] = {
        ".", "..", "*.kpt.new", "*.json.new", ".DS_Store", ".calibration-*", ".gathering-*",
        ".job-*", ".reported-*", KP_PAUSE_MARKER_PREFIX "*", NULL,
    };
    DIR *listing = create_and_open(given);
    if (!listing) {
        KP_NOT_RECORDING("cannot create %s: %s; choose another path", given, strerror(errno));
        return NULL;
    }
    bool is_trace = launched;
    bool has_other_files = false;
    for (struct dirent *entry; !is_trace && (entry = readdir(listing));) {
        is_trace = matches(entry->d_name, trace_files);
        has_other_files |= !matches(entry->d_name, ignored_files);
    }
    closedir(listing);
    if (has_other_files && !is_trace) {
        KP_NOT_RECORDING("%s has other files and is not a trace; choose another path", given);
        return NULL;
    }
    if (is_trace && !launched && kp_current_job().rank < 0)
        kp_notify("kprof: %s holds an earlier run, and this one is added to it\n", given);
    return realpath(given, NULL);
}
