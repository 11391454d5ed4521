/* A stress test of libkprof, with no Python. Threads emit spans and allocate memory, in a process
 * and its forked child, while another sink is repeatedly opened and closed. Three sinks get all of
 * that: a whole one, one that folds at its size limit, and one that keeps only totals. Some
 * of the brief sinks have patterns, and some start during a `kprof pause`. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arrays.h"

enum { THREADS = 4, SPANS = 20000, SHARED = 4096, IDLE_THREADS = 100, SPANS_BEFORE_IDLE = 300 };

/* Blocks that any thread may free, so that many are freed by a thread that did not allocate
 * them. */
static void *_Atomic shared[SHARED];

/* Stores a block in `shared`, and frees the one that was there. */
static void replace(int index, void *block) {
    void *old = atomic_exchange(&shared[index % SHARED], block);
    kprof_block_freed((uintptr_t)old);
    free(old);
}

static void *emit(void *unused) {
    kp_thread *thread = kprof_thread();
    kp_track *track = kprof_thread_track(thread);
    for (int i = 0; i < SPANS; i++) {
        kp_frame frame = {.owner = 1, .category = KP_FOR};
        frame.label = kprof_label(KP_FOR, 1, (kp_text){"native", 6}, (kp_text){"", 0}, i % 100);
        kp_record record = {0};
        kprof_begin(thread, track, &frame, &record);
        void *block = malloc(100);
        kprof_block_allocated((uintptr_t)block, 100, true);
        if (i % 7 == 0) kprof_block_rename((uintptr_t)block, (kp_text){"named", 5});
        replace(i, block);
        kprof_end(thread, track, 0, &record);
    }
    return unused;
}

static pthread_barrier_t idle_barrier;

/* Emits a few spans, and then stays inside one for the whole run, in a partly filled chunk. */
static void *emit_and_idle(void *unused) {
    kp_thread *thread = kprof_thread();
    kp_track *track = kprof_thread_track(thread);
    uint32_t label = kprof_label(KP_REGION, 0, (kp_text){"idle", 4}, (kp_text){"", 0}, 0);
    for (int i = 1; i <= SPANS_BEFORE_IDLE; i++) {
        kprof_begin_plain(thread, track, 1, 0, label, KP_REGION);
        for (int waits = 0; i == SPANS_BEFORE_IDLE && waits < 2; waits++)
            pthread_barrier_wait(&idle_barrier);
        kprof_end_plain(thread, track);
    }
    return unused;
}

static int open_sink(const char *prefix, uint64_t max_size, kp_sink_filters filters,
                     bool watch_blocks) {
    int sink = kprof_sink_open_filtered(prefix, (kp_text){"{}", 2}, max_size, false, &filters);
    if (sink < 0) exit(1);
    kprof_sink_watch_blocks(sink, watch_blocks);
    return sink;
}

int main(void) {
    int lasting[] = {
        open_sink("whole/host", 1 << 30, (kp_sink_filters){0}, true),
        open_sink("folded/host", 10 << 20, (kp_sink_filters){0}, true),
        open_sink("totals/host", 1 << 30, (kp_sink_filters){.totals_only = true}, true),
    };
    pthread_t idle_threads[IDLE_THREADS];
    pthread_barrier_init(&idle_barrier, NULL, IDLE_THREADS + 1);
    for (int i = 0; i < IDLE_THREADS; i++)
        pthread_create(&idle_threads[i], NULL, emit_and_idle, NULL);
    pthread_barrier_wait(&idle_barrier);
    if (fork() == 0) {
        emit(NULL);
        _exit(0);
    }
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, emit, NULL);
    FILE *marker = fopen("marker", "w");
    fprintf(marker, "%d", (int)getpid());
    fclose(marker);
    for (int i = 0; i < 50; i++) {
        kp_sink_filters filters = {
            .exclude = i % 5 == 1 ? "nat*" : NULL,
            .pause_marker = i % 3 == 1 ? "marker" : NULL,
            .totals_only = i % 4 == 0,
        };
        int brief = open_sink("brief/host", 1 << 16, filters, i % 2);
        usleep(200);
        kprof_sink_set_ending(brief, KP_STOPPED);
        kprof_sink_close(brief);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_wait(&idle_barrier);
    for (int i = 0; i < IDLE_THREADS; i++) pthread_join(idle_threads[i], NULL);
    for (int i = 0; i < SHARED; i++) replace(i, NULL);
    wait(NULL);
    for (size_t i = 0; i < sizeof lasting / sizeof *lasting; i++)
        kprof_sink_set_ending(lasting[i], KP_EXITED);
    puts(kprof_clock_name());
    return 0;
}
