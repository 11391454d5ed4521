/* Notices on stderr, such as that a trace file can take no more. Writing one must not harm the
 * program, whatever the program has done with its stderr. */
#include "internal.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The C version of `_WRITE_ERROR_ADVICE` in kprof/tracefile/header.py. */
static const char *advice_for(int error) {
    switch (error) {
    case ENOSPC:
    case EDQUOT:
        return "free some disk space, or record elsewhere";
    case ENOMEM:
        return "raise the limit on the process's address space (ulimit -v)";
    case EFBIG:
        return "raise the limit on the size of files (ulimit -f)";
    case EMFILE:
        return "raise the limit on open files (ulimit -n)";
    default:
        return "record elsewhere";
    }
}

/* For a thread with its own table of descriptors: returns a copy of the program's stderr, or -1. */
static int copy_stderr(void) {
#ifdef SYS_pidfd_getfd
    int process = (int)syscall(SYS_pidfd_open, getpid(), 0);
    if (process < 0) return -1;
    int copy = (int)syscall(SYS_pidfd_getfd, process, STDERR_FILENO, 0);
    close(process);
    return copy;
#else
    return -1;
#endif
}

/* Writes text, without the signal that a closed pipe or the limit on file sizes would raise. */
static void write_without_signals(int fd, const char *text) {
    sigset_t signals, previous;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals, &previous);
    if (write(fd, text, strlen(text)) < 0 && (errno == EPIPE || errno == EFBIG)) {
        int raised = errno == EPIPE ? SIGPIPE : SIGXFSZ;
        sigset_t pending;
        sigpending(&pending);
        sigemptyset(&signals);
        sigaddset(&signals, raised);
        if (sigismember(&pending, raised)) sigwait(&signals, &raised);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void kp_notify(const char *format, ...) {
    char line[8192]; /* enough for the longest path */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    write_without_signals(STDERR_FILENO, line);
}

bool kp_notify_full(int error, const struct stat *expected) {
    int fd = kp_has_own_descriptors ? copy_stderr() : STDERR_FILENO;
    if (fd < 0) return false;
    char reason[200] = "the size limit was reached; raise --max-size, or annotate fewer spans";
    char line[sizeof reason + 80];
    if (error)
        snprintf(reason, sizeof reason, "the file could not grow (%s); %s", strerror(error),
                 advice_for(error));
    snprintf(line, sizeof line, "kprof: process %d is not recorded from here on: %s\n",
             (int)getpid(), reason);
    /* The program may have closed its stderr, and then opened a file that got the same number. */
    struct stat current;
    if (expected->st_mode && fstat(fd, &current) == 0 && current.st_dev == expected->st_dev &&
        current.st_ino == expected->st_ino)
        write_without_signals(fd, line);
    if (kp_has_own_descriptors) close(fd);
    return true;
}
