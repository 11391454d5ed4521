/* libkprof with no Python: threads emit and allocate while a second sink comes and goes, and the process forks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arrays.h"

enum { THREADS = 4, SPANS = 20000, SHARED = 4096 };

/* Each thread frees what another put here. */
static void *_Atomic shared[SHARED];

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
    for (int i = 0; i < 50; i++) {
        int part = kprof_sink_open("parts/host", (kp_text){"{}", 2}, 1 << 16, false);
        if (part < 0) return 1;
        kprof_sink_watch_blocks(part, i % 2);
        usleep(200);
        kprof_sink_set_ending(part, 1);
        kprof_sink_close(part);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < SHARED; i++) replace(i, NULL);
    wait(NULL);
    kprof_sink_set_ending(whole, 2);
    puts(kprof_clock_name());
    return 0;
}
