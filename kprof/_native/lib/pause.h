/* Pausing a sink from outside the process: `kprof pause` and `kprof resume`. */
#ifndef KPROF_PAUSE_H
#define KPROF_PAUSE_H

#include "kprof.h"

/* The pause flag of a process that has no sink. */
extern const uint32_t kp_always_clear;
/* A span whose epoch is this or later goes to sink 0, and to no other. It is UINT32_MAX while that
 * is not so for new spans: sink 0 is closed or paused, or another sink is open. */
extern _Atomic uint32_t kp_only_sink_since;

/* Returns whether an epoch was during one of a sink's pauses. */
bool kp_was_paused(int index, uint32_t epoch);
/* Like kp_live_epoch, but it changes nothing, so it is safe in a signal handler. */
uint32_t kp_sample_epoch(void);
/* Pauses and resumes the sinks, as `kprof pause` and `kprof resume` have asked. */
void kp_follow_pause_requests(void);

/* The caller of each of the rest holds kp_lock. */

/* Prepares a sink that has no file yet. `marker` is the path of the file that exists while the
 * trace is paused on this host, or NULL. Returns false if memory ran out. */
bool kp_pause_open(int index, const char *marker);
/* Returns its copy of `marker`, which lasts until kp_pause_close. */
const char *kp_pause_marker_of(int index);
/* Starts to watch the pause flag of a sink's new file. `header` is its mapped header. */
void kp_pause_watch_file(int index, int fd, kp_file_header *header);
/* Stops watching a file that is being closed. */
void kp_pause_forget_file(int index);
void kp_pause_close(int index);
/* Updates what the hot path reads. Call it when a sink opens or closes, or a pause begins or ends. */
void kp_pause_update(void);

#endif
