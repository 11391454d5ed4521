/* The process's and each thread's state, and its handling at load, thread exit and fork. */
#include "internal.h"

#include <stdlib.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "pause.h"
#include "usage.h"

kp_state kprof_state = {.epoch = 1, .pause_flag = &kp_always_clear};
pthread_mutex_t kp_lock = PTHREAD_MUTEX_INITIALIZER;

_Thread_local kp_thread *kp_current KP_FAST_TLS;
_Thread_local bool kp_has_own_descriptors KP_FAST_TLS;
static kp_thread *all_threads;
static pthread_key_t exit_key; /* its destructor runs when a thread exits */
/* The states of finished threads. A new thread reuses one, and continues its partly filled chunks,
 * so that many short-lived threads do not make a large file. */
static kp_thread *idle_threads;

pid_t kp_thread_id(void) {
#ifdef __linux__
    return (pid_t)syscall(SYS_gettid);
#else
    return 0;
#endif
}

/* The caller holds kp_lock. */
static kp_thread *find_thread(pid_t id) {
    kp_thread *thread = all_threads;
    while (thread && thread->id != id) thread = thread->next;
    return thread;
}

kp_thread *kp_thread_with_id(pid_t id) {
    pthread_mutex_lock(&kp_lock);
    kp_thread *thread = find_thread(id);
    pthread_mutex_unlock(&kp_lock);
    return thread;
}

static void thread_exited(void *state) {
    kp_thread *thread = state;
    kprof_usage_end_thread();
    kprof_track_finish(thread, &thread->track);
    kprof_track_finish(thread, &thread->loop_track);
    thread->task_track = NULL;
    thread->nvtx_depth = 0;
    thread->muted = thread->in_loop = false;
    kp_current = NULL;
    pthread_mutex_lock(&kp_lock);
    for (int index = 0; index < KP_MAX_SINKS; index++)
        if (thread->streams[index].since != kp_sink_since[index])
            kp_stream_release(&thread->streams[index]);
    thread->id = 0;
    thread->next_idle = idle_threads;
    idle_threads = thread;
    pthread_mutex_unlock(&kp_lock);
}

/* Gives the calling thread a state. Returns NULL if memory ran out. */
static kp_thread *thread_started(void) {
    pthread_mutex_lock(&kp_lock);
    kp_thread *thread = idle_threads;
    if (thread) idle_threads = thread->next_idle;
    if (!thread && (thread = calloc(1, sizeof *thread))) {
        thread->next = all_threads;
        all_threads = thread;
    }
    if (thread) {
        thread->id = kp_thread_id();
        kprof_track_init(&thread->track); /* under the lock, for kprof_thread_number */
    }
    pthread_mutex_unlock(&kp_lock);
    if (!thread) return NULL;
    pthread_setspecific(exit_key, thread);
    return kp_current = thread;
}

kp_thread *kprof_thread(void) {
    kp_thread *thread = kp_current;
    return KP_UNLIKELY(!thread) ? thread_started() : thread;
}

kp_track *kprof_thread_track(kp_thread *thread) { return &thread->track; }

uint32_t kprof_thread_number(int id) {
    pthread_mutex_lock(&kp_lock);
    kp_thread *thread = id ? find_thread(id) : NULL;
    uint32_t number = thread ? thread->track.id : 0;
    pthread_mutex_unlock(&kp_lock);
    return number;
}

bool *kprof_thread_muted(kp_thread *thread) { return &thread->muted; }

void kprof_thread_set_task(kp_thread *thread, kp_track *(*task_track)(void)) {
    thread->task_track = task_track;
}

void kp_threads_release(int index) {
    if (kp_current) kp_stream_release(&kp_current->streams[index]);
    for (kp_thread *thread = idle_threads; thread; thread = thread->next_idle)
        kp_stream_release(&thread->streams[index]);
}

uint32_t kprof_next_epoch(void) {
    pthread_mutex_lock(&kp_lock);
    uint32_t epoch = ++kprof_state.epoch;
    pthread_mutex_unlock(&kp_lock);
    return epoch;
}

static void before_fork(void) { pthread_mutex_lock(&kp_lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&kp_lock); }

static void after_fork_in_child(void) {
    kprof_state.pid = (uint32_t)getpid();
    for (kp_thread *thread = all_threads; thread; thread = thread->next)
        thread->id = thread == kp_current ? kp_thread_id() : 0;
    kp_sinks_after_fork();
    kp_queue_after_fork();
    pthread_mutex_unlock(&kp_lock);
}

__attribute__((constructor)) static void on_load(void) {
    kprof_state.pid = (uint32_t)getpid();
    kp_clock_detect();
    pthread_key_create(&exit_key, thread_exited);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
