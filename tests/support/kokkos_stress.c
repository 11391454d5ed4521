/* A stress test of the Kokkos tool. Several threads emit every kind of event at once, and then
 * forked children do. */
#include "kokkos/kokkos.h"

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, STEPS = 3000, FORKS = 5 };

/* Emits one of each event. `number` sets the length of the names. */
static void step(const void *address, int number) {
    kp_space host = {"Host"}, device = {"Cuda"};
    char name[400];
    snprintf(name, sizeof name, "%0*d", number % 300, number % 300);
    uint64_t kernel;
    uint32_t section;
    kokkosp_create_profile_section("section", &section);
    kokkosp_start_profile_section(section);
    kokkosp_push_profile_region("region");
    kokkosp_allocate_data(device, name, address, 8);
    kokkosp_begin_deep_copy(device, name, address, host, NULL, NULL, 8);
    kokkosp_begin_parallel_for(name, 1, &kernel);
    kokkosp_end_parallel_for(kernel);
    kokkosp_end_deep_copy();
    kokkosp_dual_view_sync(name, address, true);
    kokkosp_deallocate_data(device, name, address, 8);
    kokkosp_pop_profile_region();
    kokkosp_destroy_profile_section(section);
    if (number % 100 == 0) kokkosp_declare_metadata("step", name);
}

static void *work(void *address) {
    for (int number = 0; number < STEPS; number++) step(address, number);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    char blocks[THREADS];
    kokkosp_init_library(0, 20240906, 0, NULL);
    for (int number = 0; number < 300; number++) step(NULL, number);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, &blocks[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < FORKS; i++) {
        int status;
        if (fork() == 0) {
            step(NULL, 0);
            _exit(0);
        }
        if (wait(&status) < 0 || status) return 1;
    }
    kokkosp_finalize_library();
    return 0;
}
