/* libkprof as a Kokkos tool: the types of the Kokkos Tools interface, and what the files in this
 * folder share. None of them needs Python or the GIL. */
#ifndef KPROF_KOKKOS_H
#define KPROF_KOKKOS_H

#include "hot.h"

#include <string.h>

#include "compiled.h"

/* Kokkos passes these types by value, except the settings, so their sizes must match its own. */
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

/* Every entry point's name, without the `kokkosp_` prefix, and its parameter types. */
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

/* Another tool's entry points. */
#define KP_MEMBER(name, ...) void (*name)(__VA_ARGS__);
typedef struct {
    KP_KOKKOS_ENTRIES(KP_MEMBER)
} kp_tool;

/* The tool that follows kprof in KOKKOS_TOOLS_LIBS. An entry point that it lacks is NULL. */
extern kp_tool kp_next_tool;
extern char *kp_next_tool_path; /* NULL if there is no next tool */
/* True while this thread runs the next tool's code. Kokkos makes our symbols global, so when that
 * tool calls one of its own entry points, the call arrives at ours. Such a call is forwarded back
 * to the tool, and is not recorded. */
extern _Thread_local bool kp_in_next_tool KP_FAST_TLS;

/* Calls the next tool's entry point `name`, if it has one. `arguments` is in parentheses. */
#define KP_FORWARD(name, arguments)            \
    do {                                       \
        if (KP_UNLIKELY(kp_next_tool.name)) {  \
            bool was_inside = kp_in_next_tool; \
            kp_in_next_tool = true;            \
            kp_next_tool.name arguments;       \
            kp_in_next_tool = was_inside;      \
        }                                      \
    } while (0)

/* Returns the calling thread's state, or NULL if the current call should not be recorded. */
static inline kp_thread *kp_recording_thread(void) {
    return kp_watchers() && !kp_in_next_tool ? kp_current_thread() : NULL;
}

/* Faster forms of `kprof_label`, with a cache. If memory ran out, they return NULL and 0. */
const kp_label *kp_cached_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file);

static inline uint32_t kp_cached_label_id(uint8_t category, uint32_t dev_id, kp_text name,
                                          kp_text file) {
    const kp_label *label = kp_cached_label(category, dev_id, name, file);
    return label ? label->id : 0;
}

/* Returns the owner token of a Kokkos span. Its top two bits, 01, distinguish it from the tokens of
 * Python's spans and of compiled code's. */
static inline uint64_t kp_kokkos_owner(uint8_t category, uint64_t id) {
    return UINT64_C(1) << 62 | (uint64_t)category << 58 | (id & ((UINT64_C(1) << 58) - 1));
}

static inline bool kp_is_kokkos_owner(uint64_t owner) { return owner >> 62 == 1; }

/* Writes metadata to the open recordings, and keeps it for those that start later. */
void kp_kokkos_metadata(kp_text key, kp_text value);

/* Creates a section with this label, and starts it. Returns its id. */
uint32_t kp_section_begin(uint32_t label);
/* Stops and destroys the section with this id, if there is one. */
void kp_section_end(uint32_t id);

/* Standalone recording, for a process in which Python has not loaded kprof. */

/* Calls kp_standalone_start in such a process, once, whether Kokkos or NVTX asks first. */
void kp_start_unless_python(void);
/* Starts the recordings that the environment asks for. */
void kp_standalone_start(void);
/* Stops sampling, and marks them as ended with KP_STOPPED or KP_EXITED. Their files stay open. */
void kp_standalone_end(uint32_t ending);
/* Marks them as stopped, and closes their files. */
void kp_standalone_close(void);

enum { KP_MAX_PATH = 4096 };

#define KP_NOT_RECORDING(format, ...) kp_notify("kprof: not recording: " format "\n", __VA_ARGS__)

/* What a file's header says about its recording. */
typedef struct {
    long long claim;   /* the rank that claimed the folder, or negative for none */
    const char *token; /* distinguishes two recordings to one folder */
    int64_t span_ns;   /* the overhead of one span, or negative if it is unknown */
    unsigned rate;     /* of the sampler, in hertz, or 0 if the recording has no samples */
    const char *trace; /* the trace's folder, even if the file is written in a staging folder */
    const char *only, *exclude; /* the patterns of those options, one on each line, or NULL */
} kp_recording;

/* Returns a file header's JSON, which the caller must free, or NULL if memory ran out. */
char *kp_header_json(const kp_recording *recording);
/* Writes FOLDER/HOST, the start of a trace file's path. Returns whether it fitted in `size`. */
bool kp_file_prefix(char *prefix, size_t size, const char *folder);
/* Writes the path of this host's pause marker in a trace. Returns whether it fitted in `size`. */
bool kp_pause_marker(char *path, size_t size, const char *trace);
/* Creates the trace's folder if necessary, and returns its absolute path, which the caller must
 * free. Prints why and returns NULL if it cannot, or if the folder has other files and is not a
 * trace. `launched` means that `kprof run` has prepared the folder already. */
char *kp_prepare_folder(const char *given, bool launched);

/* A process's rank, and the number of ranks in its job. Each is -1 if it is unknown. */
typedef struct {
    long long rank, size;
} kp_job;

/* Reads this process's rank from the variables that MPI launchers, Slurm and torchrun set. */
kp_job kp_current_job(void);
/* Returns the whole number in an environment variable, or -1 if it is unset or not a number. */
long long kp_env_number(const char *variable);

#endif
