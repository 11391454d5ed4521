/* libkprof as a Kokkos tool: the interface's types, and what the kokkos_*.c files share.
 * Nothing here needs Python, or the GIL. */
#ifndef KPROF_KOKKOS_H
#define KPROF_KOKKOS_H

#include "hot.h"

#include <string.h>

#include "compiled.h"

/* Kokkos passes all but the settings by value, so their sizes are part of the interface. */
typedef struct {
    char name[64];
} kp_space;

typedef struct {
    bool fencing, unused[255];
} kp_tool_settings;

typedef struct {
    void (*actions[32])(uint32_t);
} kp_tool_actions;

typedef struct {
    uint64_t words[10];
} kp_tuning_value;

typedef struct {
    size_t type_id;
    int goal;
} kp_tuning_goal;

/* Every entry point, less its `kokkosp_`. */
#define KP_KOKKOS_ENTRIES(X)                                                                       \
    X(init_library, int, uint64_t, uint32_t, void *)                                               \
    X(finalize_library, void)                                                                      \
    X(request_tool_settings, uint32_t, kp_tool_settings *)                                         \
    X(provide_tool_programming_interface, uint32_t, kp_tool_actions)                               \
    X(parse_args, int, char **)                                                                    \
    X(print_help, char *)                                                                          \
    X(declare_metadata, const char *, const char *)                                                \
    X(begin_parallel_for, const char *, uint32_t, uint64_t *)                                      \
    X(begin_parallel_reduce, const char *, uint32_t, uint64_t *)                                   \
    X(begin_parallel_scan, const char *, uint32_t, uint64_t *)                                     \
    X(begin_fence, const char *, uint32_t, uint64_t *)                                             \
    X(end_parallel_for, uint64_t)                                                                  \
    X(end_parallel_reduce, uint64_t)                                                               \
    X(end_parallel_scan, uint64_t)                                                                 \
    X(end_fence, uint64_t)                                                                         \
    X(push_profile_region, const char *)                                                           \
    X(pop_profile_region, void)                                                                    \
    X(create_profile_section, const char *, uint32_t *)                                            \
    X(start_profile_section, uint32_t)                                                             \
    X(stop_profile_section, uint32_t)                                                              \
    X(destroy_profile_section, uint32_t)                                                           \
    X(profile_event, const char *)                                                                 \
    X(allocate_data, kp_space, const char *, const void *, uint64_t)                               \
    X(deallocate_data, kp_space, const char *, const void *, uint64_t)                             \
    X(begin_deep_copy, kp_space, const char *, const void *, kp_space, const char *, const void *, \
      uint64_t)                                                                                    \
    X(end_deep_copy, void)                                                                         \
    X(dual_view_sync, const char *, const void *, bool)                                            \
    X(dual_view_modify, const char *, const void *, bool)                                          \
    X(declare_output_type, const char *, size_t, void *)                                           \
    X(declare_input_type, const char *, size_t, void *)                                            \
    X(request_values, size_t, size_t, const void *, size_t, void *)                                \
    X(begin_context, size_t)                                                                       \
    X(end_context, size_t, kp_tuning_value)                                                        \
    X(declare_optimization_goal, size_t, kp_tuning_goal)

#define KP_DECLARE(name, ...) KP_API void kokkosp_##name(__VA_ARGS__);
KP_KOKKOS_ENTRIES(KP_DECLARE)

#define KP_MEMBER(name, ...) void (*name)(__VA_ARGS__);
typedef struct {
    KP_KOKKOS_ENTRIES(KP_MEMBER)
} kp_tool;

/* The tool after this one in KOKKOS_TOOLS_LIBS. It has NULL for what it does not define. */
extern kp_tool kp_next_tool;
extern char *kp_next_tool_path; /* or NULL */
/* True inside that tool. Kokkos makes our symbols global, so a tool that calls one of its own
 * entry points arrives at ours. Such a call is passed back to it, and is no event. */
extern _Thread_local bool kp_in_next_tool KP_FAST_TLS;

#define KP_PASS_ON(name, arguments)           \
    do {                                      \
        if (KP_UNLIKELY(kp_next_tool.name)) { \
            bool inside = kp_in_next_tool;    \
            kp_in_next_tool = true;           \
            kp_next_tool.name arguments;      \
            kp_in_next_tool = inside;         \
        }                                     \
    } while (0)

#define KP_NO_TEXT ((kp_text){"", 0})

static inline kp_text kp_text_of(const char *string) {
    return string ? (kp_text){string, strlen(string)} : KP_NO_TEXT;
}

/* The calling thread, if a call is an event and anybody watches. */
static inline kp_thread *kp_watched_thread(void) {
    return kp_watchers() && !kp_in_next_tool ? kp_current_thread() : NULL;
}

/* A quicker `kprof_label`. If memory ran out, the first gives NULL and the second 0. */
const kp_label *kp_find_recent(uint8_t category, uint32_t dev_id, kp_text name, kp_text file);

static inline uint32_t kp_recent_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file) {
    const kp_label *label = kp_find_recent(category, dev_id, name, file);
    return label ? label->id : 0;
}

/* Owners of spans. The top two bits keep them apart from Python's, and from compiled code's. */
static inline uint64_t kp_kokkos_owner(uint8_t category, uint64_t id) {
    return UINT64_C(1) << 62 | (uint64_t)category << 58 | (id & ((UINT64_C(1) << 58) - 1));
}

static inline bool kp_is_kokkos_owner(uint64_t owner) { return owner >> 62 == 1; }

/* Writes a note that recordings which begin later get too. */
void kp_kokkos_note(kp_text key, kp_text value);

/* With no Python to do it: starts the recordings that the environment asks for, and ends them. */
void kp_standalone_start(void);
void kp_standalone_end(uint32_t ending);
void kp_standalone_close(void);

enum { KP_LONGEST_PATH = 4096 };

#define KP_NOT_RECORDING(format, ...) fprintf(stderr, "kprof: not recording: " format "\n", __VA_ARGS__)

typedef struct {
    long long claim; /* negative for none */
    const char *token;
    int64_t span_ns; /* negative if unknown */
} kp_recording;

/* Returns a file header's JSON, to be freed, or NULL. */
char *kp_describe(const kp_recording *recording);
/* Writes FOLDER/HOST, with which a file's path starts. Returns whether it fitted. */
bool kp_file_prefix(char *prefix, size_t size, const char *folder);
/* Makes the folder, and refuses one that is not a trace. Returns its whole path, or NULL. */
char *kp_prepare_folder(const char *given, bool launched);

/* Here, a number that is not given is -1. */
typedef struct {
    long long rank, size;
} kp_job;

kp_job kp_own_job(void);
long long kp_number_in(const char *variable);

#endif
