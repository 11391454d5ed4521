/* Starting, configuring and finalizing the Kokkos tool, and loading the next tool in the list. */
#include "kokkos.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

kp_tool kp_next_tool;
char *kp_next_tool_path;
_Thread_local bool kp_in_next_tool KP_FAST_TLS;

static _Atomic bool python_controls; /* whether Python starts and stops the recordings */
static _Atomic bool connected;       /* whether Kokkos has initialized the tool */

void kprof_kokkos_host(void) {
    python_controls = true;
    /* If Kokkos started before `import kprof`, end its recordings: Python takes over. */
    kp_standalone_close();
}

bool kprof_kokkos_connected(void) { return connected; }

void kp_start_unless_python(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!python_controls) pthread_once(&once, kp_standalone_start);
}

static void *open_tool(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* as Kokkos would have */
    if (!library)
        kp_notify("kprof: continuing without the next Kokkos tool: %s\n", dlerror());
    return library;
}

/* Kokkos loads only the first tool in its list, and each tool loads the one after it. Given kprof's
 * `position` in the list, this loads the next tool and sets `position` to that tool's. Returns the
 * library's handle, or NULL. */
static void *load_next_tool(int *position) {
    const char *variable = getenv("KOKKOS_TOOLS_LIBS");
    if (!variable) variable = getenv("KOKKOS_PROFILE_LIBRARY");
    char *list = variable ? strdup(variable) : NULL;
    char *rest;
    char *path = list ? strtok_r(list, ";", &rest) : NULL;
    void *library = NULL;
    int index = 0;
    for (; path; path = strtok_r(NULL, ";", &rest), index++) {
        if (index <= *position) continue;
        library = open_tool(path);
        if (!library || !dlsym(library, "kprof_state")) break;
        library = NULL; /* skip a second copy of kprof, which would record everything twice */
    }
    if (library) kp_next_tool_path = realpath(path, NULL);
    free(list);
    *position = index;
    return library;
}

/* Fills in kp_next_tool from the library's symbols. */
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
        kp_start_unless_python();
        /* If NVTX started the recording, its header was written before the next tool was known. */
        if (kp_next_tool_path && !python_controls)
            kp_kokkos_metadata(kp_text_of("kokkos-next-tool"), kp_text_of(kp_next_tool_path));
        /* Bind last, so that the next tool does not get the calibration's events. */
        if (library) bind_next_tool(library);
    }
    KP_FORWARD(init_library, (next_position, version, device_count, devices));
}

/* Ends only standalone recordings. In a Python program, this is called after the interpreter has
 * exited, and Python has ended the recordings itself. */
void kokkosp_finalize_library(void) {
    kp_standalone_end(KP_EXITED);
    KP_FORWARD(finalize_library, ());
}

void kokkosp_request_tool_settings(uint32_t count, kp_tool_settings *settings) {
    KP_FORWARD(request_tool_settings, (count, settings));
    /* Fencing is on unless a tool turns it off. Keep the next tool's choice only if it has one of
     * these callbacks, since Kokkos fences only for them. */
    const kp_tool *next = &kp_next_tool;
    bool next_is_fenced = next->begin_parallel_for || next->end_parallel_for ||
                     next->begin_parallel_reduce || next->end_parallel_reduce ||
                     next->begin_parallel_scan || next->end_parallel_scan ||
                     next->push_profile_region || next->pop_profile_region;
    settings->fencing = kp_env_number("KPROF_FENCE") == 1 || (next_is_fenced && settings->fencing);
    kp_kokkos_metadata(kp_text_of("kokkos-fencing"), kp_text_of(settings->fencing ? "1" : "0"));
}

void kokkosp_print_help(char *program) {
    puts("kprof takes no arguments. It reads these variables:\n"
         "  KPROF_OUTPUT=FOLDER    where to record; read it with `kprof report FOLDER`\n"
         "  KPROF_FENCE=1          wait for the device around each kernel and region\n"
         "  KPROF_LINES=1          sample the native functions that run under each kernel\n"
         "  KPROF_RATE=HZ          samples for each second of a thread's CPU time (default: 250)\n"
         "  KPROF_MAX_SIZE=SIZE    the limit for each process's file (default: 4GiB)\n"
         "  KPROF_ONLY=GLOBS       record only the names that match; one pattern on each line\n"
         "  KPROF_EXCLUDE=GLOBS    do not record the names that match\n"
         "  KPROF_START_PAUSED=1   wait for Kokkos::Profiling::markEvent(\"kprof.resume\")");
    fflush(stdout);
    KP_FORWARD(print_help, (program));
}

/* The remaining entry points only forward the call to the next tool. */

void kokkosp_provide_tool_programming_interface(uint32_t count, kp_tool_actions actions) {
    KP_FORWARD(provide_tool_programming_interface, (count, actions));
}

void kokkosp_parse_args(int count, char **arguments) { KP_FORWARD(parse_args, (count, arguments)); }

void kokkosp_declare_output_type(const char *name, size_t id, void *info) {
    KP_FORWARD(declare_output_type, (name, id, info));
}

void kokkosp_declare_input_type(const char *name, size_t id, void *info) {
    KP_FORWARD(declare_input_type, (name, id, info));
}

void kokkosp_request_values(size_t context, size_t input_count, const void *inputs,
                            size_t output_count, void *outputs) {
    KP_FORWARD(request_values, (context, input_count, inputs, output_count, outputs));
}

void kokkosp_begin_context(size_t context) { KP_FORWARD(begin_context, (context)); }

void kokkosp_end_context(size_t context, kp_tuning_value value) {
    KP_FORWARD(end_context, (context, value));
}

void kokkosp_declare_optimization_goal(size_t context, kp_tuning_goal goal) {
    KP_FORWARD(declare_optimization_goal, (context, goal));
}
