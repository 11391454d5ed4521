/* The process's resource usage, which usage.c measures and keeps in each file's header. */
#ifndef KPROF_USAGE_H
#define KPROF_USAGE_H

#include "kprof.h"

/* Measures the usage, and writes it in each file. Unless `even_if_recent`, this does nothing until
 * the next measurement is due, so it is cheap to call often. The caller must not hold kp_lock. */
KP_API void kprof_usage_update(bool even_if_recent);
/* Reads the calling thread's times for the last time. The kernel discards them as it ends. */
KP_API void kprof_usage_end_thread(void);

/* Takes the measurement from which a new sink's figures count. */
void kp_usage_start(int index);
void kp_usage_stop(int index);
void kp_usage_after_fork(void);

/* How the scheduler has treated the calling thread up to some time. */
typedef struct {
    int64_t time_ns, cpu_ns;
    int32_t preemptions, sleeps;
} kp_scheduler_reading;

kp_scheduler_reading kp_read_scheduler(int64_t time_ns);
/* Returns how long a thread was preempted between two readings. Time off the CPU counts as that,
 * unless the thread gave up its core more often than it lost it. */
int64_t kp_preempted_ns(kp_scheduler_reading before, kp_scheduler_reading after);

/* These two are in sink.c. */

/* Returns whether the sink's file exists, and its recording has not ended. */
bool kp_sink_is_running(int index);
/* Stores `usage` in the sink's header with its checksum, if the file exists. */
void kp_sink_write_usage(int index, kp_usage usage);

#endif
