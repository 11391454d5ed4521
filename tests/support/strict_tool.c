/* A Kokkos tool for tests. It logs each call to tool-PID.log, and aborts on any sequence of calls
 * that would crash or mislead a real tool: spans that do not nest, a kernel inside a kernel, an
 * empty name, an unknown section, address or memory space, or a call from a forked child. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

typedef struct { char name[64]; } Space;
typedef struct { void (*fence)(uint32_t); void *reserved[31]; } Interface;
typedef unsigned long long ull;

enum { FIRST_SECTION_ID = 900 }; /* unlike kprof's ids, so that a mix-up is detected */

static enum { NEW, STARTED, FINISHED } stage;
static pid_t owner_pid;
static struct { const char *kind; uint64_t id; } stack[512];
static int depth, open_kernels, section_count;
static uint64_t next_id = 1ull << 40;
static enum { GONE, STOPPED, RUNNING } sections[64];
static struct { const void *address; uint64_t size; } allocations[1024];
static void (*fence)(uint32_t);
static char log_path[64];

#define REQUIRE(condition) \
    if (!(condition)) { \
        fprintf(stderr, "strict tool: %s fails in %s\n", #condition, __func__); \
        abort(); \
    }
#define LOG(...) do { \
    REQUIRE(stage == STARTED && owner_pid == getpid()); \
    FILE *log = fopen(log_path, "a"); \
    fprintf(log, __VA_ARGS__); \
    fputc('\n', log); \
    fclose(log); \
} while (0)

void kokkosp_init_library(int sequence, uint64_t version, uint32_t devices, void *info) {
    REQUIRE(stage == NEW && !devices && !info);
    stage = STARTED;
    owner_pid = getpid();
    snprintf(log_path, sizeof log_path, "tool-%d.log", (int)owner_pid);
    LOG("init %d %llu", sequence, (ull)version);
}
void kokkosp_request_tool_settings(uint32_t count, bool *settings) {
    LOG("settings %u %d", count, settings[0]);
    settings[0] = !getenv("STRICT_NO_FENCES");
}
void kokkosp_provide_tool_programming_interface(uint32_t count, Interface interface) {
    LOG("interface %u", count);
    fence = interface.fence;
}
void kokkosp_parse_args(int count, char **words) {
    for (int i = 1; i < count; i++) {
        if (!strcmp(words[i], "--bad")) exit(3);
        LOG("arg %s", words[i]);
    }
}
void kokkosp_finalize_library(void) {
    REQUIRE(!depth);
    for (int i = 0; i < section_count; i++) REQUIRE(sections[i] != RUNNING);
    LOG("finalize");
    printf("strict tool is done\n");
    stage = FINISHED;
}

/* Open a span and return its id. The ids differ from kprof's, so that a mix-up is detected. */
static uint64_t push(const char *kind, const char *name) {
    REQUIRE(depth < 512 && *name);
    stack[depth].kind = kind;
    return stack[depth++].id = next_id += 7;
}
/* Close the innermost span, which must have this kind, and this id unless `id` is NULL. */
static void pop(const char *kind, const uint64_t *id) {
    REQUIRE(depth-- && !strcmp(stack[depth].kind, kind) && (!id || *id == stack[depth].id));
    LOG("end %s", kind);
}
/* Define the begin and end entry points for a kernel or a fence. */
#define SPAN_WITH_ID(symbol, kind, is_kernel) \
    void kokkosp_begin_##symbol(const char *name, uint32_t device, uint64_t *id) { \
        REQUIRE(!*id && (open_kernels += is_kernel) <= 1); \
        *id = push(kind, name); \
        LOG("%s %s @%x", kind, name, device); \
    } \
    void kokkosp_end_##symbol(uint64_t id) { \
        open_kernels -= is_kernel; \
        pop(kind, &id); \
    }
SPAN_WITH_ID(parallel_for, "for", 1)
SPAN_WITH_ID(parallel_reduce, "reduce", 1)
SPAN_WITH_ID(parallel_scan, "scan", 1)
SPAN_WITH_ID(fence, "fence", 0)

void kokkosp_push_profile_region(const char *name) {
    push("region", name);
    LOG("region %s", name);
}
void kokkosp_pop_profile_region(void) { pop("region", NULL); }

void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    REQUIRE(*name && section_count < 64);
    sections[section_count] = STOPPED;
    *id = FIRST_SECTION_ID + section_count++;
    LOG("section %s", name);
}
/* Define an entry point that takes a section from the state `from` to the state `to`. */
#define SECTION(verb, from, to) \
    void kokkosp_##verb##_profile_section(uint32_t id) { \
        REQUIRE(id - FIRST_SECTION_ID < 64 && sections[id - FIRST_SECTION_ID] == from); \
        sections[id - FIRST_SECTION_ID] = to; \
        LOG(#verb " %u", id); \
    }
SECTION(start, STOPPED, RUNNING)
SECTION(stop, RUNNING, STOPPED)
SECTION(destroy, STOPPED, GONE)

static const char *checked_name(const Space *space) {
    REQUIRE(!strcmp(space->name, "Host") || !strncmp(space->name, "Cuda", 4));
    return space->name;
}
/* Return the index of the allocation at `address`, or -1. NULL finds a free entry. */
static int find_allocation(const void *address) {
    for (int i = 0; i < 1024; i++)
        if (allocations[i].address == address) return i;
    return -1;
}
void kokkosp_allocate_data(Space space, const char *name, const void *address, uint64_t size) {
    int index = find_allocation(NULL);
    REQUIRE(*name && find_allocation(address) < 0 && index >= 0);
    allocations[index].address = address;
    allocations[index].size = size;
    LOG("allocate %s %s %p %llu", checked_name(&space), name, address, (ull)size);
}
void kokkosp_deallocate_data(Space space, const char *name, const void *address, uint64_t size) {
    int index = find_allocation(address);
    REQUIRE(index >= 0 && allocations[index].size == size);
    allocations[index].address = NULL;
    LOG("deallocate %s %s %p %llu", checked_name(&space), name, address, (ull)size);
}
void kokkosp_begin_deep_copy(Space dst, const char *dst_name, const void *dst_address, Space src,
                             const char *src_name, const void *src_address, uint64_t size) {
    push("copy", "copy");
    LOG("copy %s %s %p <- %s %s %p %llu", checked_name(&dst), dst_name, dst_address,
        checked_name(&src), src_name, src_address, (ull)size);
}
void kokkosp_end_deep_copy(void) { pop("copy", NULL); }

void kokkosp_profile_event(const char *name) {
    if (!strcmp(name, "wait")) fence(0); /* lets a test make the tool call back into kprof */
    LOG("mark %s", name);
}
void kokkosp_declare_metadata(const char *key, const char *value) { LOG("fact %s=%s", key, value); }
void kokkosp_dual_view_modify(const char *name, const void *address, bool on_device) {
    LOG("modify %s %p %d", name, address, on_device);
}
void kokkosp_dual_view_sync(const char *name, const void *address, bool on_device) {
    LOG("sync %s %p %d", name, address, on_device);
}
