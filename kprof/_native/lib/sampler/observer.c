/* What the collector finds out by looking at the program's threads from outside, once a round:
 * which are blocked, which block the sampler's signal, and whether the timers miss a line. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <string.h>

enum { MS = 1000000 };
/* A long wait is written in parts, so that the live viewer sees it and a kill loses little. */
enum { MIN_WAIT_RECORD_NS = 50 * MS, MAX_WAIT_RECORD_NS = 1000 * MS };
enum { MAX_UNSAMPLED_NS = 12 * MS }; /* after this much CPU time, suspect a blocked signal */
/* By chance, a line passes this margin in fewer than one test in 10,000. */
enum { PROBE_READS = 3, PROBES_PER_TEST = 150, LOCKSTEP_MARGIN = 25 };

static bool has_listed_python_threads; /* in this round */
static _Atomic pid_t ignored_thread_id;

void kprof_sampler_ignore_thread(int id) { ignored_thread_id = id; }

static void set_python_state(pid_t id, uintptr_t state) {
    kp_sampled_thread *thread = id ? kp_sampled_thread_with_id(id) : NULL;
    if (thread) thread->python_state = state;
}

/* Captures a thread's Python frames and spans, even if its timer has never fired. */
static void capture(kp_memory *memory, kp_sampled_thread *thread, kp_sample *sample,
                    uint8_t flags) {
    kprof_memory_reset(memory, memory->thread_id);
    if (kp_python && !has_listed_python_threads) kp_python->list_threads(memory, set_python_state);
    has_listed_python_threads = true;
    if (!thread->recorder) thread->recorder = kp_thread_with_id(thread->id);
    sample->flags = flags;
    sample->epoch = kp_live_epoch();
    sample->time_ns = kp_now_without_thread();
    kp_capture_other_thread(memory, thread, sample);
}

void kp_flush_waiting(kp_memory *memory, kp_sampled_thread *thread) {
    kp_sample *sample = &thread->waiting_sample;
    sample->weight_ns = thread->unwritten_wait_ns;
    thread->unwritten_wait_ns = 0;
    if (sample->weight_ns) kp_write_sample(memory, thread, sample);
}

/* Returns whether a thread has run since its CPU clock was observed, a moment ago. */
static bool is_on_core(const kp_sampled_thread *thread) {
    return kp_cpu_ns(thread->id) != thread->observed_cpu_ns;
}

/* Returns how much of the time that a thread has been blocked is in no sample yet. The wall clock,
 * less the time on a core or waiting for one, is a clock that runs only while it is blocked. */
static int64_t uncharged_wait_ns(const kp_sampled_thread *thread) {
    int64_t blocked_ns =
        thread->observed_ns - thread->observed_cpu_ns - kp_run_queue_ns(thread->id);
    return blocked_ns > thread->charged_until_ns ? blocked_ns - thread->charged_until_ns : 0;
}

/* A thread that is blocked at a random moment is charged the whole round, which is right on
 * average. On a busy machine the moment is not random, as the collector gets a core just when the
 * thread gives it up. So a thread is never charged more than it has really been blocked.
 *
 * A thread that has not run since it was last found blocked still has the same stack.
 *
 * A sample's epoch must be from a moment at which the thread is known to have been blocked: it may
 * wake at any time, and end a pause. So `epoch` is from before its CPU clock was last observed. */
static void observe_waiting(kp_memory *memory, kp_sampled_thread *thread, int64_t round_ns,
                            int64_t used_ns, uint32_t epoch) {
    int64_t wait_ns = round_ns;
    kp_sample *sample = &thread->waiting_sample;
    if (used_ns || !thread->is_waiting) {
        kp_flush_waiting(memory, thread);
        thread->waited_ns = 0;
        thread->is_waiting = false;
        if (used_ns >= round_ns - round_ns / 100) return;
        /* Reading /proc is slow, and a pool worker's waits are not written. */
        if (thread->is_pool_worker || is_on_core(thread)) return;
        char state = kp_scheduler_state(thread->id);
        thread->has_ended = state == 'Z';
        if (state != 'S' && state != 'D') return;
        capture(memory, thread, sample, KP_SAMPLE_WAITING);
        if (is_on_core(thread)) return; /* it woke up meanwhile */
        thread->is_waiting = true;
        int64_t uncharged_ns = uncharged_wait_ns(thread);
        if (wait_ns > uncharged_ns) wait_ns = uncharged_ns;
    } else {
        sample->epoch = epoch;
    }
    thread->charged_until_ns += wait_ns;
    if (!sample->epoch || !sample->python_count) return; /* paused, or an idle pool's worker */
    sample->time_ns = kp_now_without_thread();
    thread->waited_ns += wait_ns;
    thread->unwritten_wait_ns += wait_ns;
    int64_t unwritten_ns = thread->unwritten_wait_ns;
    if (unwritten_ns >= MAX_WAIT_RECORD_NS ||
        (unwritten_ns >= MIN_WAIT_RECORD_NS && unwritten_ns >= thread->waited_ns / 4))
        kp_flush_waiting(memory, thread);
}

/* While a thread blocks the signal, its timer is stopped, so that no signal is left pending for
 * `sigwait` to find. The collector samples it instead, without native frames. */
static void observe_signal_mask(kp_memory *memory, kp_sampled_thread *thread, int64_t cpu_ns) {
    static kp_sample sample;
    if (!thread->blocks_signal && cpu_ns - thread->sampled_cpu_ns < MAX_UNSAMPLED_NS) return;
    thread->blocks_signal = kp_blocks_signal(thread->id);
    if (!thread->blocks_signal) return;
    if (thread->timer >= 0 || thread->perf_event >= 0) {
        kp_timers_stop_all(); /* the other threads get new ones at the end of this round */
        kp_discard_pending_signals();
    }
    capture(memory, thread, &sample, 0);
    sample.weight_ns = cpu_ns - atomic_exchange(&thread->sampled_cpu_ns, cpu_ns);
    if (sample.epoch && sample.weight_ns > 0) kp_write_sample(memory, thread, &sample);
}

/* Lockstep. A CPU timer fires on the kernel's tick, so in a loop that is paced at a multiple of the
 * tick it always finds the same part of the loop. The collector wakes at random moments instead. If
 * it finds a thread on some line far more often than the timer does, the timer is in lockstep. */

/* Returns the label of a running thread's line, or 0. A running thread's frames change while they
 * are read, so only a line that stays the same for several reads counts. */
static uint32_t probe_line(kp_memory *memory, kp_sampled_thread *thread) {
    static kp_memory stack_memory; /* apart from `memory`, so that it prefetches only the stack */
    kp_python_frame frames[PROBE_READS];
    uintptr_t stack_limit;
    for (unsigned i = 0; i < PROBE_READS; i++) {
        kprof_memory_prefetch(&stack_memory, memory->thread_id);
        if (!kp_python->read_stack(&stack_memory, thread->python_state, &frames[i], 1, &stack_limit))
            return 0;
        if (frames[i].code != frames[0].code) return 0;
    }
    uint32_t label = kp_python_frame_label(memory, frames[0]);
    for (unsigned i = 1; i < PROBE_READS; i++)
        if (kp_python_frame_label(memory, frames[i]) != label) return 0;
    return label;
}

/* Probes succeed more often while a core is free. So each is paired with one of the timer's samples
 * from the same round, and both cover the same phases of the program. */
static void observe_lockstep(kp_memory *memory, kp_sampled_thread *thread) {
    uint32_t timer_label = thread->lockstep.latest_label;
    thread->lockstep.latest_label = 0;
    if (!timer_label || thread->timer < 0 || !is_on_core(thread)) return;
    uint32_t probed_label = probe_line(memory, thread);
    thread->lockstep.timer[timer_label % KP_LOCKSTEP_BUCKETS]++;
    if (probed_label) thread->lockstep.probed[probed_label % KP_LOCKSTEP_BUCKETS]++;
    if (++thread->lockstep.probes < PROBES_PER_TEST) return;

    for (unsigned i = 0; i < KP_LOCKSTEP_BUCKETS; i++)
        if (thread->lockstep.probed[i] >= 2 * thread->lockstep.timer[i] + LOCKSTEP_MARGIN)
            kp_write_sampler_meta(KP_META_SAMPLER_LOCKSTEP, "1");
    memset(&thread->lockstep, 0, sizeof thread->lockstep);
}

unsigned kp_observe_threads(kp_memory *memory) {
    unsigned running = 0;
    has_listed_python_threads = false;
    for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next) {
        if (!thread->id || thread->has_ended) continue;
        uint32_t epoch = kp_live_epoch();
        int64_t now_ns = kp_system_ns(CLOCK_MONOTONIC), cpu_ns = kp_cpu_ns(thread->id);
        if (cpu_ns < 0) { /* it has ended */
            thread->observed_cpu_ns = -1;
            kp_flush_waiting(memory, thread);
            continue;
        }
        if (thread->id == ignored_thread_id) continue;
        int64_t round_ns = now_ns - thread->observed_ns, used_ns = cpu_ns - thread->observed_cpu_ns;
        thread->observed_ns = now_ns;
        thread->observed_cpu_ns = cpu_ns;
        if (used_ns) observe_lockstep(memory, thread);
        observe_waiting(memory, thread, round_ns, used_ns, epoch);
        if (used_ns) observe_signal_mask(memory, thread, cpu_ns);
        running += !thread->is_waiting && !thread->has_ended;
        thread->is_pool_worker = false;
    }
    return running;
}

#endif
