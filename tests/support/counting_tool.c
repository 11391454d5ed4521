/* A Kokkos tool that counts its calls, as an independent check on kprof's counts.
 *
 * At finalize it prints lines of the form "count N KIND NAME". It aborts if it is given an id that
 * it did not create. Built with -DDECLINE, it asks Kokkos not to fence around each kernel. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char name[64];
} space;

static struct {
    char *key;
    uint64_t count;
} counts[4096];
static uint64_t next_id = 7000, open_ids[64];
static int depth;

/* Add `amount` to the counter for this kind and name. */
static void add(const char *kind, const char *name, uint64_t amount) {
    char key[4096];
    snprintf(key, sizeof key, "%s %s", kind, name);
    int i = 0;
    while (counts[i].key && strcmp(counts[i].key, key)) i++;
    if (!counts[i].key) counts[i].key = strdup(key);
    counts[i].count += amount;
}

void kokkosp_end_parallel_for(uint64_t id) {
    if (!depth || open_ids[--depth] != id) abort();
}

/* These call another entry point of the tool, as real tools do. */
void kokkosp_end_parallel_reduce(uint64_t id) { kokkosp_end_parallel_for(id); }
void kokkosp_end_parallel_scan(uint64_t id) { kokkosp_end_parallel_for(id); }
void kokkosp_end_fence(uint64_t id) { kokkosp_end_parallel_for(id); }

#define BEGIN(symbol, kind)                                                       \
    void kokkosp_begin_##symbol(const char *name, uint32_t device, uint64_t *id) { \
        add(kind, name, 1);                                                       \
        *id = open_ids[depth++] = next_id += 3;                                   \
    }
BEGIN(parallel_for, "for")
BEGIN(parallel_reduce, "reduce")
BEGIN(parallel_scan, "scan")
BEGIN(fence, "fence")

void kokkosp_profile_event(const char *name) { add("mark", name, 1); }
void kokkosp_push_profile_region(const char *name) { add("region", name, 1); }
void kokkosp_pop_profile_region(void) { add("total", "pops", 1); }

static char *sections[64];
static uint32_t section_count;

void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    sections[section_count] = strdup(name);
    *id = 500 + section_count++;
}

void kokkosp_stop_profile_section(uint32_t id) {
    if (id - 500 >= section_count) abort();
    add("section", sections[id - 500], 1);
}

void kokkosp_allocate_data(space memory_space, const char *name, const void *address,
                           uint64_t size) {
    add("allocations", memory_space.name, 1);
    add("allocated", memory_space.name, size);
}

void kokkosp_deallocate_data(space memory_space, const char *name, const void *address,
                             uint64_t size) {
    add("freed", memory_space.name, size);
}

void kokkosp_begin_deep_copy(space to, const char *dst_name, const void *dst, space from,
                             const char *src_name, const void *src, uint64_t size) {
    add("total", "copies", 1);
    add("total", "copied", size);
}

void kokkosp_declare_metadata(const char *key, const char *value) { add("metadata", key, 1); }

void kokkosp_parse_args(int count, char **words) {
    for (int i = 0; i < count; i++) add("argument", words[i], 1);
}

typedef struct {
    void (*fence)(uint32_t), (*more[31])(void);
} actions;

void kokkosp_provide_tool_programming_interface(uint32_t count, actions offered) {
    add("total", "fence-address", (uintptr_t)offered.fence);
}

#ifdef DECLINE
void kokkosp_request_tool_settings(uint32_t count, bool *settings) { settings[0] = false; }
#endif

void kokkosp_init_library(int position, uint64_t version, uint32_t count, void *devices) {
    add("total", "position", position);
}

void kokkosp_finalize_library(void) {
    for (int i = 0; counts[i].key; i++)
        printf("count %llu %s\n", (unsigned long long)counts[i].count, counts[i].key);
    fflush(stdout);
}
