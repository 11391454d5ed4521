/* A stress test of libkprof, with no Python. Threads emit spans and allocate memory, in a process
 * and its forked child, while a second sink is repeatedly opened and closed. Some of those sinks
 * have patterns, and some start during a `kprof pause`. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arrays.h"

enum { THREADS = 4, SPANS = 20000, SHARED = 4096 };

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
        frame.label = kprof_label(KP_FOR, 1, (kp_text){"native", 6}, (kp_text){"", 0}, i % 300);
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

int main(void) {
    int whole = kprof_sink_open("whole/host", (kp_text){"{}", 2}, 1 << 30, false);
    if (whole < 0) return 1;
    kprof_sink_watch_blocks(whole, true);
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
        };
        int brief =
            kprof_sink_open_filtered("brief/host", (kp_text){"{}", 2}, 1 << 16, false, &filters);
        if (brief < 0) return 1;
        kprof_sink_watch_blocks(brief, i % 2);
        usleep(200);
        kprof_sink_set_ending(brief, KP_STOPPED);
        kprof_sink_close(brief);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < SHARED; i++) replace(i, NULL);
    wait(NULL);
    kprof_sink_set_ending(whole, KP_EXITED);
    puts(kprof_clock_name());
    return 0;
}
