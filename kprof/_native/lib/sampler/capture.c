/* Taking one sample: the signal handler, and the collector's version of it for another thread. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <errno.h>

#include "pause.h"

enum { MAX_REST_NS = 2000000, SLOW_SAMPLE_NS = 100000 };

/* Returns whether there were any frames. See `kp_interpreter.read_stack` for `stack_limit`. */
static bool read_python_frames(kp_memory *memory, uintptr_t state, kp_sample *sample,
                               uintptr_t *stack_limit) {
    sample->python_count = 0;
    if (!state) return false;
    sample->python_count =
        kp_python->read_stack(memory, state, sample->python, KP_MAX_PYTHON_FRAMES, stack_limit);
    if (sample->python_count == KP_MAX_PYTHON_FRAMES) sample->flags |= KP_SAMPLE_TRUNCATED;
    return sample->python_count;
}

/* Copies the spans that are open on a track. The track may be in the middle of growing its array
 * of frames, or belong to another thread, so it is read as untrusted memory. */
static void read_track(kp_memory *memory, const kp_track *address, kp_sample *sample) {
    kp_track track;
    if (!kprof_memory_read(memory, (uintptr_t)address, &track, sizeof track)) return;
    for (uint32_t i = 0; i < track.depth && i < KP_MAX_SPANS; i++) {
        kp_frame frame;
        uintptr_t frame_address = (uintptr_t)track.frames + i * sizeof frame;
        if (!kprof_memory_read(memory, frame_address, &frame, sizeof frame)) return;
        sample->spans[i].label = frame.label;
        sample->spans[i].epoch = frame.epoch;
        sample->is_compiling = frame.label && frame.category == KP_COMPILE;
        sample->span_count++;
    }
}

/* Copies the open spans of the task that is running in the interpreter's `state`. Returns false if
 * there is no such task, or if it has no open span. */
static bool read_task_spans(kp_memory *memory, uintptr_t state, kp_sample *sample) {
    uintptr_t track = state ? kp_python->task_track(memory, state) : 0;
    if (track) read_track(memory, (const kp_track *)track, sample);
    return sample->span_count;
}

/* Copies the calling thread's open spans. */
static void read_own_spans(kp_memory *memory, uintptr_t state, kp_sample *sample) {
    kp_thread *recorder = kp_current;
    sample->span_count = 0;
    for (int sink = 0; sink < KP_MAX_SINKS; sink++)
        sample->parents[sink] = recorder && recorder->in_loop ? recorder->parents[sink] : 0;
    if (!recorder) return;
    const kp_track *track = kp_native_track(recorder);
    /* The engine learns of a switch of tasks only at the new task's next event. */
    if (track == &recorder->track && read_task_spans(memory, state, sample)) return;
    if (track != &recorder->track || track->depth) read_track(memory, track, sample);
}

/* Copies the open spans of another thread, which may be changing them. */
static void read_spans(kp_memory *memory, const kp_sampled_thread *thread, kp_sample *sample) {
    kp_thread *recorder = thread->recorder;
    uint8_t in_loop = 0;
    sample->span_count = 0;
    for (int sink = 0; sink < KP_MAX_SINKS; sink++) sample->parents[sink] = 0;
    if (!recorder) return;
    kprof_memory_read(memory, (uintptr_t)&recorder->in_loop, &in_loop, sizeof in_loop);
    if (in_loop) {
        uintptr_t parents = (uintptr_t)recorder->parents;
        kprof_memory_read(memory, parents, sample->parents, sizeof sample->parents);
    } else if (read_task_spans(memory, thread->python_state, sample)) {
        return;
    }
    read_track(memory, in_loop ? &recorder->loop_track : &recorder->track, sample);
}

void kp_capture_other_thread(kp_memory *memory, kp_sampled_thread *thread, kp_sample *sample) {
    uintptr_t stack_limit;
    sample->native_count = 0;
    read_python_frames(memory, thread->python_state, sample, &stack_limit);
    read_spans(memory, thread, sample);
}

/* Tells each library on a sample's stack who called it, in case it has a thread pool. */
static void note_caller(kp_sampled_thread *thread, const kp_sample *sample) {
    uint64_t compiled[KP_MAX_NATIVE_FRAMES]; /* those outside frame `i`, outermost first */
    unsigned count = 0;
    for (unsigned i = sample->native_count; i--;) {
        kp_native_frame frame = sample->native[i];
        if (!frame.module) continue;
        kp_module *module = kp_module_at(frame.module);
        if (!module->path) {
            compiled[count++] = (uint64_t)frame.module << 32 | frame.offset;
            continue;
        }
        if (i && sample->native[i - 1].module == frame.module) continue; /* once is enough */
        module->last_caller = thread;
        module->caller_instruction = sample->python_count ? sample->python[0].instruction : 0;
        for (unsigned depth = 0; depth <= count && depth < KP_MAX_BORROWED_FRAMES; depth++)
            module->caller_frames[depth] = depth < count ? compiled[count - 1 - depth] : 0;
    }
}

/* Returns the library whose thread pool a sample is from, such as OpenBLAS, or NULL. */
static const kp_module *pool_library(const kp_sample *sample) {
    /* Skip the outermost frames, which are the C library's start of the thread. */
    uint32_t c_library = sample->native_count ? sample->native[sample->native_count - 1].module : 0;
    for (unsigned i = sample->native_count; i--;) {
        uint32_t number = sample->native[i].module;
        kp_sampled_thread *caller = number ? kp_module_at(number)->last_caller : NULL;
        if (number != c_library && caller && caller->id) return kp_module_at(number);
    }
    return NULL;
}

/* Adds the compiled frames from which a pool's library was last seen being called, outside the
 * worker's own. They count only while the launcher is still in the same call from Python. */
static void borrow_compiled_frames(const kp_module *pool, kp_sample *sample) {
    if (!sample->python_count || sample->python[0].instruction != pool->caller_instruction) return;
    for (unsigned depth = 0; depth < KP_MAX_BORROWED_FRAMES; depth++) {
        uint64_t frame = pool->caller_frames[depth];
        if (!frame || sample->native_count == KP_MAX_NATIVE_FRAMES) return;
        sample->native[sample->native_count++] =
            (kp_native_frame){(uint32_t)(frame >> 32), (uint32_t)frame};
    }
}

static bool has_compiled_frames(const kp_sample *sample) {
    for (unsigned i = 0; i < sample->native_count; i++)
        if (sample->native[i].module && !kp_module_at(sample->native[i].module)->path) return true;
    return false;
}

/* Returns whether a sample's innermost frame is in this module. */
static bool is_running_in(const kp_sample *sample, const kp_module *module) {
    return sample->native[0].module && kp_module_at(sample->native[0].module) == module;
}

/* Gives a sample of a thread that runs no Python the line and spans of the thread it works for.
 * numba's loops say which that is. For other pools, it is the last to call the pool's library. */
static void borrow_from_launcher(kp_sampled_thread *thread, kp_sample *sample) {
    bool in_loop = kp_current && kp_current->in_loop;
    const kp_module *pool = in_loop ? NULL : pool_library(sample);
    pid_t id = in_loop ? kp_current->launching_thread_id : (pid_t)kprof_state.pid;
    kp_sampled_thread *launcher = pool ? pool->last_caller : kp_sampled_thread_with_id(id);
    uintptr_t stack_limit;
    if (!launcher || launcher == thread) return;
    sample->flags |= KP_SAMPLE_BORROWED;
    read_python_frames(&thread->memory, launcher->python_state, sample, &stack_limit);
    if (!sample->span_count && !in_loop) read_spans(&thread->memory, launcher, sample);
    if (pool && is_running_in(sample, pool) && !has_compiled_frames(sample))
        borrow_compiled_frames(pool, sample);
}

static void capture(kp_sampled_thread *thread, const ucontext_t *context, kp_sample *sample) {
    kp_memory *memory = &thread->memory;
    uintptr_t stack_limit = 0;
    kprof_memory_prefetch(memory, thread->id);
    thread->python_state = kp_python ? kp_python->current_state() : 0;
    thread->recorder = kp_current;

    sample->flags = 0;
    bool runs_python = read_python_frames(memory, thread->python_state, sample, &stack_limit);
    read_own_spans(memory, thread->python_state, sample);
    /* The native frames of a compilation are not kept, and LLVM's are slow to unwind. */
    sample->native_count = 0;
    if (!(sample->span_count && sample->is_compiling))
        sample->native_count =
            kp_unwind(&thread->unwinder, memory, context, stack_limit, sample->native);
    /* Without Python, a thread works for itself if it has a span open, or is the main thread. */
    bool is_launcher =
        kp_python ? runs_python : sample->span_count || thread->id == (pid_t)kprof_state.pid;
    if (!is_launcher) borrow_from_launcher(thread, sample);
    else if (runs_python || sample->span_count) note_caller(thread, sample);
}

static void take_sample(kp_sampled_thread *thread, const ucontext_t *context) {
    /* If the queue is full, the next sample that fits also covers this one's time. */
    if (thread->added - thread->taken == KP_QUEUE_LENGTH) return;

    kp_sample *sample = &thread->queue[thread->added % KP_QUEUE_LENGTH];
    int64_t cpu_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID);
    sample->weight_ns = cpu_ns - atomic_exchange(&thread->sampled_cpu_ns, cpu_ns);
    sample->epoch = kp_sample_epoch();
    if (!sample->epoch || sample->weight_ns <= 0) return;
    sample->time_ns = kp_now_without_thread();
    capture(thread, context, sample);
    thread->added++;
}

/* After a sample, the program runs for at least as long as the sample took. Otherwise a deep stack
 * at a high rate would leave it no time at all. A skipped sample's time goes to the next. */
static void take_sample_if_rested(const ucontext_t *context) {
    kp_sampled_thread *thread = kp_sampled_thread_with_id(kp_thread_id());
    int64_t start_ns = kp_system_ns(CLOCK_MONOTONIC);
    if (!thread || start_ns < thread->resting_until_ns) return;
    take_sample(thread, context);
    int64_t end_ns = kp_system_ns(CLOCK_MONOTONIC), taken_ns = end_ns - start_ns;
    if (taken_ns > SLOW_SAMPLE_NS) { /* time without a core does not count */
        int64_t cpu_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID) - thread->sampled_cpu_ns;
        if (cpu_ns < taken_ns) taken_ns = cpu_ns;
    }
    thread->resting_until_ns = end_ns + (taken_ns < MAX_REST_NS ? taken_ns : MAX_REST_NS);
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)number;
    int saved_errno = errno;
    bool is_from_sampler = info->si_code == SI_TIMER || info->si_code == POLL_IN;
    if (is_from_sampler && kp_sample_sinks) take_sample_if_rested(context);
    errno = saved_errno;
}

static bool handler_is_installed(void) {
    struct sigaction action;
    return sigaction(KP_SAMPLE_SIGNAL, NULL, &action) == 0 && action.sa_sigaction == on_signal;
}

bool kp_handler_install(bool *was_missing) {
    struct sigaction action;
    sigaction(KP_SAMPLE_SIGNAL, NULL, &action);
    *was_missing = action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN;
    if (!*was_missing) return action.sa_sigaction == on_signal;
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
    /* The program's handlers must not run inside this one: both might not fit on the stack. */
    sigfillset(&action.sa_mask);
    return sigaction(KP_SAMPLE_SIGNAL, &action, NULL) == 0;
}

void kp_handler_remove(void) {
    if (handler_is_installed()) signal(KP_SAMPLE_SIGNAL, SIG_DFL);
}

/* Setting the action to one that ignores the signal discards it, even where it is blocked. */
void kp_discard_pending_signals(void) {
    struct sigaction previous;
    if (!handler_is_installed()) return;
    sigaction(KP_SAMPLE_SIGNAL, &(struct sigaction){.sa_handler = SIG_DFL}, &previous);
    sigaction(KP_SAMPLE_SIGNAL, &previous, NULL);
}

#endif
