/* A Kokkos tool that logs each call to tool-PID.log, and aborts on all that real tools abort on. */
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

static enum { NEW, STARTED, FINISHED } stage;
static pid_t owner;
static struct { const char *kind; uint64_t id; } stack[512];
static int depth, kernels, section_count;
static uint64_t next_id = 1ull << 40;
static enum { GONE, STOPPED, RUNNING } sections[64];
static struct { const void *at; uint64_t size; } blocks[1024];
static void (*fence)(uint32_t);
static char file[64];

#define NEED(condition) \
    if (!(condition)) fprintf(stderr, "strict tool: %s fails in %s\n", #condition, __func__), abort()
#define LOG(...) do { \
    NEED(stage == STARTED && owner == getpid()); \
    FILE *log = fopen(file, "a"); \
    fprintf(log, __VA_ARGS__), fputc('\n', log), fclose(log); \
} while (0)

void kokkosp_init_library(int sequence, uint64_t version, uint32_t devices, void *info) {
    NEED(stage == NEW && !devices && !info);
    stage = STARTED, owner = getpid();
    snprintf(file, sizeof file, "tool-%d.log", (int)owner);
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
    NEED(!depth);
    for (int i = 0; i < section_count; i++) NEED(sections[i] != RUNNING);
    LOG("finalize");
    printf("strict tool is done\n");
    stage = FINISHED;
}

static uint64_t push(const char *kind, const char *name) {
    NEED(depth < 512 && *name);
    stack[depth].kind = kind;
    return stack[depth++].id = next_id += 7;
}
static void pop(const char *kind, const uint64_t *id) {
    NEED(depth-- && !strcmp(stack[depth].kind, kind) && (!id || *id == stack[depth].id));
    LOG("end %s", kind);
}
#define NUMBERED(symbol, kind, is_kernel) \
    void kokkosp_begin_##symbol(const char *name, uint32_t device, uint64_t *id) { \
        NEED(!*id && (kernels += is_kernel) <= 1); \
        *id = push(kind, name); \
        LOG("%s %s @%x", kind, name, device); \
    } \
    void kokkosp_end_##symbol(uint64_t id) { kernels -= is_kernel, pop(kind, &id); }
NUMBERED(parallel_for, "for", 1)
NUMBERED(parallel_reduce, "reduce", 1)
NUMBERED(parallel_scan, "scan", 1)
NUMBERED(fence, "fence", 0)

void kokkosp_push_profile_region(const char *name) {
    push("region", name);
    LOG("region %s", name);
}
void kokkosp_pop_profile_region(void) { pop("region", NULL); }

void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    NEED(*name && section_count < 64);
    sections[section_count] = STOPPED;
    *id = 900 + section_count++;
    LOG("section %s", name);
}
#define SECTION(verb, from, to) \
    void kokkosp_##verb##_profile_section(uint32_t id) { \
        NEED(id - 900 < 64 && sections[id - 900] == from); \
        sections[id - 900] = to; \
        LOG(#verb " %u", id); \
    }
SECTION(start, STOPPED, RUNNING)
SECTION(stop, RUNNING, STOPPED)
SECTION(destroy, STOPPED, GONE)

static const char *known(const Space *space) {
    NEED(!strcmp(space->name, "Host") || !strncmp(space->name, "Cuda", 4));
    return space->name;
}
static int find(const void *at) {
    for (int i = 0; i < 1024; i++)
        if (blocks[i].at == at) return i;
    return -1;
}
void kokkosp_allocate_data(Space space, const char *name, const void *at, uint64_t size) {
    int place = find(NULL);
    NEED(*name && find(at) < 0 && place >= 0);
    blocks[place].at = at, blocks[place].size = size;
    LOG("allocate %s %s %p %llu", known(&space), name, at, (ull)size);
}
void kokkosp_deallocate_data(Space space, const char *name, const void *at, uint64_t size) {
    int place = find(at);
    NEED(place >= 0 && blocks[place].size == size);
    blocks[place].at = NULL;
    LOG("deallocate %s %s %p %llu", known(&space), name, at, (ull)size);
}
void kokkosp_begin_deep_copy(Space to, const char *to_name, const void *to_at, Space from,
                             const char *from_name, const void *from_at, uint64_t size) {
    push("copy", "copy");
    LOG("copy %s %s %p <- %s %s %p %llu", known(&to), to_name, to_at, known(&from), from_name,
        from_at, (ull)size);
}
void kokkosp_end_deep_copy(void) { pop("copy", NULL); }

void kokkosp_profile_event(const char *name) {
    if (!strcmp(name, "wait")) fence(0);
    LOG("mark %s", name);
}
void kokkosp_declare_metadata(const char *key, const char *value) { LOG("fact %s=%s", key, value); }
void kokkosp_dual_view_modify(const char *name, const void *at, bool on_device) {
    LOG("modify %s %p %d", name, at, on_device);
}
void kokkosp_dual_view_sync(const char *name, const void *at, bool on_device) {
    LOG("sync %s %p %d", name, at, on_device);
}
