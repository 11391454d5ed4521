/* The tool's life: starting, settings and finishing, and the tool that comes after it. */
#include "kokkos.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

kp_tool kp_next_tool;
char *kp_next_tool_path;
_Thread_local bool kp_in_next_tool KP_FAST_TLS;

static _Atomic bool hosted, connected;

void kprof_kokkos_host(void) {
    hosted = true;
    kp_standalone_close(); /* Kokkos started before `import kprof`, which takes over from here */
}

bool kprof_kokkos_connected(void) { return connected; }

static void *open_tool(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* as Kokkos would have */
    if (!library) fprintf(stderr, "kprof: going on without the next Kokkos tool: %s\n", dlerror());
    return library;
}

/* Kokkos loads only the first of its list. Each tool finds the next by its own position there.
 * Returns that one, or NULL, and moves `position` to it. */
static void *load_next_tool(int *position) {
    const char *variable = getenv("KOKKOS_TOOLS_LIBS");
    if (!variable) variable = getenv("KOKKOS_PROFILE_LIBRARY");
    char *list = variable ? strdup(variable) : NULL, *rest;
    char *path = list ? strtok_r(list, ";", &rest) : NULL;
    void *library = NULL;
    int index = 0;
    for (; path; path = strtok_r(NULL, ";", &rest), index++) {
        if (index <= *position) continue;
        library = open_tool(path);
        if (!library || !dlsym(library, "kprof_state")) break;
        library = NULL; /* kprof, listed twice, would count everything twice */
    }
    if (library) kp_next_tool_path = realpath(path, NULL);
    free(list);
    *position = index;
    return library;
}

static void bind_next_tool(void *library) {
#define FIND(name, ...) kp_next_tool.name = (void (*)(__VA_ARGS__))dlsym(library, "kokkosp_" #name);
    KP_KOKKOS_ENTRIES(FIND)
}

/* A process can hold several copies of Kokkos, and each starts the tool. */
void kokkosp_init_library(int position, uint64_t version, uint32_t device_count, void *devices) {
    static int next_position;
    if (!atomic_exchange(&connected, true)) {
        next_position = position;
        void *library = load_next_tool(&next_position);
        if (!hosted) kp_standalone_start();
        if (library) bind_next_tool(library); /* last: it must not see the calibration */
    }
    KP_PASS_ON(init_library, (next_position, version, device_count, devices));
}

/* In a Python program this comes after the interpreter's end, and the recording is not ours. */
void kokkosp_finalize_library(void) {
    kp_standalone_end(KP_EXITED);
    KP_PASS_ON(finalize_library, ());
}

void kokkosp_request_tool_settings(uint32_t count, kp_tool_settings *settings) {
    KP_PASS_ON(request_tool_settings, (count, settings));
    /* Fencing is on unless a tool declines it, but Kokkos fences only for these callbacks. */
    const kp_tool *next = &kp_next_tool;
    bool is_fenced = next->begin_parallel_for || next->end_parallel_for ||
                     next->begin_parallel_reduce || next->end_parallel_reduce ||
                     next->begin_parallel_scan || next->end_parallel_scan ||
                     next->push_profile_region || next->pop_profile_region;
    settings->fencing = kp_number_in("KPROF_FENCE") == 1 || (is_fenced && settings->fencing);
    kp_kokkos_note(kp_text_of("kokkos-fencing"), kp_text_of(settings->fencing ? "1" : "0"));
}

void kokkosp_print_help(char *program) {
    puts("kprof takes no arguments. It reads these variables:\n"
         "  KPROF_OUTPUT=FOLDER    where to record; read it with `kprof report FOLDER`\n"
         "  KPROF_FENCE=1          wait for the device round each kernel and region\n"
         "  KPROF_MAX_SIZE=SIZE    the limit for each process's file (default: 4GiB)\n"
         "  KPROF_START_PAUSED=1   wait for Kokkos::Profiling::markEvent(\"kprof.resume\")");
    fflush(stdout);
    KP_PASS_ON(print_help, (program));
}

/* The rest is only for the next tool. */

void kokkosp_provide_tool_programming_interface(uint32_t count, kp_tool_actions actions) {
    KP_PASS_ON(provide_tool_programming_interface, (count, actions));
}

void kokkosp_parse_args(int count, char **words) { KP_PASS_ON(parse_args, (count, words)); }

void kokkosp_declare_output_type(const char *name, size_t id, void *info) {
    KP_PASS_ON(declare_output_type, (name, id, info));
}

void kokkosp_declare_input_type(const char *name, size_t id, void *info) {
    KP_PASS_ON(declare_input_type, (name, id, info));
}

void kokkosp_request_values(size_t context, size_t input_count, const void *inputs,
                            size_t output_count, void *outputs) {
    KP_PASS_ON(request_values, (context, input_count, inputs, output_count, outputs));
}

void kokkosp_begin_context(size_t context) { KP_PASS_ON(begin_context, (context)); }

void kokkosp_end_context(size_t context, kp_tuning_value value) {
    KP_PASS_ON(end_context, (context, value));
}

void kokkosp_declare_optimization_goal(size_t context, kp_tuning_goal goal) {
    KP_PASS_ON(declare_optimization_goal, (context, goal));
}
