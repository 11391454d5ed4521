/* Stands where Nsight would, and prints each NVTX call. The numbers are those of NVTX 3's ABI. */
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
    const char *message; /* a registered string's handle is its text: see keep */
} Attributes;

typedef void (*Function)(void);
typedef struct {
    size_t size;
    int (*get_module)(int module, Function ***table, unsigned *count);
} Callbacks;

static void say(const char *verb, const char *domain, const char *text) {
    fprintf(stderr, "NVTX %s %s %s\n", domain, verb, text);
}
static void mark(const char *domain, const Attributes *a) { say("mark", domain, a->message); }
static uint64_t start(const char *domain, const Attributes *a) {
    say("start", domain, a->message);
    return (uintptr_t)a->message;
}
static void end(const char *domain, uint64_t id) { say("end", domain, (const char *)(uintptr_t)id); }
static int push(const char *domain, const Attributes *a) { return say("push", domain, a->message), 0; }
static int pop(const char *domain) { return say("pop", domain, "-"), 0; }
static const char *keep(const char *domain, const char *text) { return (void)domain, strdup(text); }
static const char *create(const char *name) { return strdup(name); }

int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t)) {
    Function **table;
    unsigned count;
    if (!((const Callbacks *)get_table(1))->get_module(5, &table, &count)) return 0;
    *table[1] = (Function)mark;
    *table[2] = (Function)start;
    *table[3] = (Function)end;
    *table[4] = (Function)push;
    *table[5] = (Function)pop;
    *table[10] = (Function)keep;
    *table[12] = (Function)create;
    return 1;
}
