/* An NVTX injection library that replaces Nsight in tests, and prints each NVTX call to stderr.
 * The structures and the numeric ids are those of NVTX 3's ABI. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    uint16_t version, size;
    uint32_t category;
    int32_t color_type;
    uint32_t color;
    int32_t payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char *message; /* a string's handle, which register_string makes a pointer to the text */
} Attributes;

typedef void (*Function)(void);
typedef struct {
    size_t size;
    int (*get_module)(int module, Function ***table, unsigned *count);
} Callbacks;

static void print_call(const char *verb, const char *domain, const char *text) {
    fprintf(stderr, "NVTX %s %s %s\n", domain, verb, text);
}
static void mark(const char *domain, const Attributes *a) { print_call("mark", domain, a->message); }
static uint64_t start(const char *domain, const Attributes *a) {
    print_call("start", domain, a->message);
    return (uintptr_t)a->message;
}
static void end(const char *domain, uint64_t id) {
    print_call("end", domain, (const char *)(uintptr_t)id);
}
static int push(const char *domain, const Attributes *a) {
    print_call("push", domain, a->message);
    return 0;
}
static int pop(const char *domain) {
    print_call("pop", domain, "-");
    return 0;
}
static const char *register_string(const char *domain, const char *text) {
    (void)domain;
    return strdup(text);
}
static const char *create_domain(const char *name) { return strdup(name); }

enum { EXPORT_TABLE_CALLBACKS = 1, MODULE_CORE2 = 5 };

/* NVTX calls this when it loads the library. It installs the functions above. */
int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t)) {
    Function **table;
    unsigned count;
    const Callbacks *callbacks = get_table(EXPORT_TABLE_CALLBACKS);
    if (!callbacks->get_module(MODULE_CORE2, &table, &count)) return 0;
    *table[1] = (Function)mark;
    *table[2] = (Function)start;
    *table[3] = (Function)end;
    *table[4] = (Function)push;
    *table[5] = (Function)pop;
    *table[10] = (Function)register_string;
    *table[12] = (Function)create_domain;
    return 1;
}
