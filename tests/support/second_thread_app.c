/* Acts as a Kokkos program that launches an OpenMP kernel from a second thread, while its main
 * thread waits inside a region. Link it against kprof's library. */
#include <pthread.h>
#include <stdint.h>
#include <time.h>

void kokkosp_init_library(int sequence, uint64_t version, uint32_t device_count, void *devices);
void kokkosp_finalize_library(void);
void kokkosp_begin_parallel_for(const char *name, uint32_t dev_id, uint64_t *event_id);
void kokkosp_end_parallel_for(uint64_t event_id);
void kokkosp_push_profile_region(const char *name);
void kokkosp_pop_profile_region(void);

enum { INTERFACE_VERSION = 20240906, OPENMP = 1 << 24 | 1 };

/* Uses 0.3 s of the calling thread's CPU time. */
static void spin(void) {
    struct timespec used = {0};
    while (used.tv_sec == 0 && used.tv_nsec < 300000000) {
        for (volatile int i = 0; i < 100000; i++) continue;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    }
}

static void *launch(void *unused) {
    uint64_t event_id;
    kokkosp_begin_parallel_for("axpy", OPENMP, &event_id);
#pragma omp parallel num_threads(3)
    spin();
    kokkosp_end_parallel_for(event_id);
    return unused;
}

int main(void) {
    pthread_t thread;
    kokkosp_init_library(0, INTERFACE_VERSION, 0, NULL);
    kokkosp_push_profile_region("join");
    pthread_create(&thread, NULL, launch, NULL);
    pthread_join(thread, NULL);
    kokkosp_pop_profile_region();
    kokkosp_finalize_library();
}
