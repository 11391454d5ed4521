/* Reading the interpreter's frames for the sampler, without the GIL.
 *
 * This depends on CPython's internal structures, so it is compiled only for the versions that it
 * has been tested on. The thread may be interrupted halfway through a call or a return, and a code
 * object may have been freed by the time that it is described, so every read is a guarded copy. */
#define Py_BUILD_CORE_MODULE
#include "sampler_module.h"
#if KP_CAN_SAMPLE_PYTHON

#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif

#include "task_index.h"

enum { MAX_THREADS = 1 << 14, MAX_LINE_TABLE_BYTES = 1 << 22, MAX_NAME_LENGTH = 1000 };
enum { CACHED_FUNCTIONS = 2048, MAX_PREFIXES = 64 };

#define READ(memory, address, variable) \
    kprof_memory_read(memory, (uintptr_t)(address), &(variable), sizeof(variable))
/* Reads one member of the structure of type `type` at `address`. */
#define READ_MEMBER(memory, address, type, member, variable) \
    READ(memory, (uintptr_t)(address) + offsetof(type, member), variable)

static uintptr_t current_state(void) { return (uintptr_t)PyGILState_GetThisThreadState(); }

/* Returns the address of a thread's innermost frame, or 0. */
static uintptr_t innermost_frame(kp_memory *memory, uintptr_t state, uintptr_t *stack_limit) {
    uintptr_t frame = 0;
    *stack_limit = 0;
#if PY_VERSION_HEX >= 0x030D0000
    READ_MEMBER(memory, state, PyThreadState, current_frame, frame);
#else
    if (READ_MEMBER(memory, state, PyThreadState, cframe, *stack_limit))
        READ_MEMBER(memory, *stack_limit, _PyCFrame, current_frame, frame);
#endif
#if PY_VERSION_HEX >= 0x030F0000
    /* Every thread has a sentinel below its frames. It is not on the C stack. */
    uintptr_t sentinel;
    if (READ_MEMBER(memory, state, PyThreadState, base_frame, sentinel) && frame == sentinel)
        return 0;
#endif
    return frame;
}

/* Whether this is the dummy frame that each call of the interpreter loop puts on the C stack. */
static bool is_entry_frame(const _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030E0000
    return frame->owner >= FRAME_OWNED_BY_INTERPRETER;
#elif PY_VERSION_HEX >= 0x030C0000
    return frame->owner == FRAME_OWNED_BY_CSTACK;
#else
    (void)frame;
    return false;
#endif
}

#ifdef Py_GIL_DISABLED
/* Without a GIL, each thread runs its own copy of a function's bytecode, and a frame's instruction
 * points into that copy. Its index is kept in the unused top bits of the code object's address, so
 * that the signal handler need not look the copy up. */
enum { COPY_INDEX_SHIFT = 48 };

static uintptr_t code_address(kp_python_frame frame) {
    return frame.code & (((uintptr_t)1 << COPY_INDEX_SHIFT) - 1);
}

/* Returns the address of the first instruction of the bytecode that the frame runs, or 0. */
static uintptr_t bytecode_address(kp_memory *memory, kp_python_frame frame,
                                  const PyCodeObject *code) {
    size_t index = frame.code >> COPY_INDEX_SHIFT;
    if (!index) return code_address(frame) + offsetof(PyCodeObject, co_code_adaptive);
    uintptr_t copies = (uintptr_t)code->co_tlbc + offsetof(_PyCodeArray, entries), address = 0;
    READ(memory, copies + index * sizeof address, address);
    return address;
}
#else
static uintptr_t code_address(kp_python_frame frame) { return frame.code; }

static uintptr_t bytecode_address(kp_memory *Py_UNUSED(memory), kp_python_frame frame,
                                  const PyCodeObject *Py_UNUSED(code)) {
    return frame.code + offsetof(PyCodeObject, co_code_adaptive);
}
#endif

static kp_python_frame position_of(const _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030E0000
    enum { TAG_BITS = 3 };
    uintptr_t code = frame->f_executable.bits & ~(uintptr_t)TAG_BITS;
#ifdef Py_GIL_DISABLED
    code |= (uintptr_t)frame->tlbc_index << COPY_INDEX_SHIFT;
#endif
    return (kp_python_frame){code, (uintptr_t)frame->instr_ptr};
#elif PY_VERSION_HEX >= 0x030D0000
    return (kp_python_frame){(uintptr_t)frame->f_executable, (uintptr_t)frame->instr_ptr};
#else
    return (kp_python_frame){(uintptr_t)frame->f_code, (uintptr_t)frame->prev_instr};
#endif
}

static unsigned read_stack(kp_memory *memory, uintptr_t state, kp_python_frame *frames,
                           unsigned capacity, uintptr_t *stack_limit) {
    uintptr_t address = innermost_frame(memory, state, stack_limit);
    unsigned count = 0;
    /* The steps are bounded too, since half-written frames could form a cycle. */
    for (unsigned steps = 0; address && count < capacity && steps <= 2 * capacity; steps++) {
        _PyInterpreterFrame frame;
        if (!kprof_memory_read(memory, address, &frame, offsetof(_PyInterpreterFrame, localsplus)))
            break;
        if (!is_entry_frame(&frame)) frames[count++] = position_of(&frame);
        else if (!*stack_limit) *stack_limit = address;
        address = (uintptr_t)frame.previous;
    }
    if (!count) *stack_limit = 0;
    return count;
}

static void list_threads(kp_memory *memory, kp_thread_visitor *visit) {
    PyInterpreterState *interpreter = PyInterpreterState_Main();
    uintptr_t state = interpreter ? (uintptr_t)PyInterpreterState_ThreadHead(interpreter) : 0;
    for (unsigned count = 0; state && count < MAX_THREADS; count++) {
        unsigned long id;
        uintptr_t stack_limit;
        if (!READ_MEMBER(memory, state, PyThreadState, native_thread_id, id)) return;
        /* A thread that has not started yet has no frames, and may have its creator's id. */
        if (innermost_frame(memory, state, &stack_limit)) visit((pid_t)id, state);
        if (!READ_MEMBER(memory, state, PyThreadState, next, state)) return;
    }
}

/* Folders whose files are, or are not, the program's own. Rules are only ever appended. */
static struct {
    char *prefix;
    bool is_own;
} file_rules[MAX_PREFIXES];
static _Atomic unsigned file_rule_count;

bool add_file_rule(const char *prefix, bool is_own) {
    for (unsigned i = 0; i < file_rule_count; i++)
        if (strcmp(file_rules[i].prefix, prefix) == 0) return true;
    char *copy = file_rule_count < MAX_PREFIXES ? strdup(prefix) : NULL;
    if (!copy) return false;
    file_rules[file_rule_count].prefix = copy;
    file_rules[file_rule_count].is_own = is_own;
    file_rule_count++;
    return true;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Returns the KP_FUNCTION_* flags for the functions of a file. The longest matching rule decides
 * whether the file is the program's own. Without one, it is, unless it is installed. */
static uint32_t file_flags(const char *path) {
    if (starts_with(path, "<frozen importlib")) return KP_FUNCTION_IMPORTS;
    bool is_installed = strstr(path, "/site-packages/") || strstr(path, "/dist-packages/");
    bool is_own = !is_installed;
    size_t longest = 0;
    for (unsigned i = 0; i < file_rule_count; i++) {
        size_t length = strlen(file_rules[i].prefix);
        if (length <= longest || !starts_with(path, file_rules[i].prefix)) continue;
        longest = length;
        is_own = file_rules[i].is_own;
    }
    return is_own ? KP_FUNCTION_OWN : 0;
}

/* Copies a string as UTF-8, into room for 4 * MAX_NAME_LENGTH + 1 bytes. Returns false if there is
 * no string at that address. A byte of a path that was not UTF-8 is restored with `is_path`. */
static bool read_string(kp_memory *memory, const PyObject *address, char *out, bool is_path) {
    PyASCIIObject header;
    if (!READ(memory, address, header) || Py_TYPE(&header) != &PyUnicode_Type) return false;
    unsigned width = header.state.kind;
    if (!header.state.compact || (width != 1 && width != 2 && width != 4)) return false;
    uintptr_t characters =
        (uintptr_t)address + (header.state.ascii ? sizeof header : sizeof(PyCompactUnicodeObject));
    for (Py_ssize_t i = 0; i < header.length && i < MAX_NAME_LENGTH; i++) {
        uint32_t character = 0;
        if (!kprof_memory_read(memory, characters + (size_t)i * width, &character, width))
            return false;
        if (is_path && character >= 0xDC80 && character <= 0xDCFF) *out++ = (char)character;
        else out += kprof_put_utf8(out, character);
    }
    *out = '\0';
    return true;
}

/* What is known of one code object. The collector alone uses these. */
typedef struct {
    /* A freed code object's address is soon reused, so these identify it too. */
    uintptr_t address;
    const PyObject *qualname, *filename, *linetable;
    int first_line;

    uint32_t label;
    size_t instruction_count;
    uint32_t *lines; /* for each instruction */
} function_entry;

static function_entry functions[CACHED_FUNCTIONS];

static uint32_t read_varint(const uint8_t **next, const uint8_t *end) {
    enum { VALUE_BITS = 6, HAS_MORE = 1 << VALUE_BITS };
    uint32_t value = 0;
    for (unsigned shift = 0; *next < end && shift < 32; shift += VALUE_BITS) {
        uint8_t byte = *(*next)++;
        value |= (uint32_t)(byte % HAS_MORE) << shift;
        if (!(byte & HAS_MORE)) break;
    }
    return value;
}

/* Decodes `co_linetable`, whose format is in CPython's InternalDocs/code_objects.md. An instruction
 * with no line, such as a loop's jump, takes the line before it. */
static void decode_lines(const uint8_t *next, const uint8_t *end, function_entry *function) {
    enum { STARTS_ENTRY = 0x80, ONE_LINE = 10, NO_COLUMNS = 13, LONG_FORM = 14 };
    uint32_t line = (uint32_t)function->first_line;
    for (size_t index = 0; index < function->instruction_count;) {
        size_t length = function->instruction_count;
        if (next < end) {
            unsigned form = *next >> 3 & 15;
            length = (*next++ & 7u) + 1;
            if (form >= ONE_LINE && form < NO_COLUMNS) line += form - ONE_LINE;
            if (form == NO_COLUMNS || form == LONG_FORM) {
                uint32_t delta = read_varint(&next, end); /* its lowest bit is the sign */
                line += delta & 1 ? -(delta >> 1) : delta >> 1;
            }
            while (next < end && !(*next & STARTS_ENTRY)) next++;
        }
        for (; length && index < function->instruction_count; length--)
            function->lines[index++] = line;
    }
}

static bool read_lines(kp_memory *memory, const PyCodeObject *code, function_entry *function) {
    PyVarObject header;
    if (!READ(memory, code->co_linetable, header) || Py_TYPE(&header) != &PyBytes_Type)
        return false;
    size_t size = (size_t)header.ob_size;
    function->instruction_count = (size_t)code->ob_base.ob_size;
    if (size > MAX_LINE_TABLE_BYTES || function->instruction_count > MAX_LINE_TABLE_BYTES)
        return false;
    uintptr_t bytes = (uintptr_t)code->co_linetable + offsetof(PyBytesObject, ob_sval);
    uint8_t *table = malloc(size + 1);
    function->lines = malloc((function->instruction_count + 1) * sizeof *function->lines);
    bool succeeded = table && function->lines && kprof_memory_read(memory, bytes, table, size);
    if (succeeded) decode_lines(table, table + size, function);
    free(table);
    return succeeded;
}

/* Copies a code object, without its bytecode. It may be one that has been freed. */
static bool read_code(kp_memory *memory, uintptr_t address, PyCodeObject *code) {
    return kprof_memory_read(memory, address, code, offsetof(PyCodeObject, co_code_adaptive)) &&
           Py_TYPE(code) == &PyCode_Type;
}

/* A freed object keeps its type. Its reference count is 0, or has been overwritten with the
 * allocator's pointer to the next free block, which is far larger than any count. */
static bool is_freed(PyCodeObject *code) {
#ifdef Py_GIL_DISABLED
    return Py_REFCNT(code) == 0;
#else
    enum { ADDRESS_BITS = 48, COUNT_BITS = 36 }; /* from Python 3.14, the top bits are flags */
    uint64_t count;
    memcpy(&count, code, sizeof count);
    count &= (1ull << ADDRESS_BITS) - 1;
    return !count || count >> COUNT_BITS;
#endif
}

static bool is_entry_for(const function_entry *function, const PyCodeObject *code) {
    return function->qualname == code->co_qualname && function->filename == code->co_filename &&
           function->linetable == code->co_linetable &&
           function->first_line == code->co_firstlineno &&
           function->instruction_count == (size_t)code->ob_base.ob_size;
}

/* Returns whether an entry's code object is still alive, and still has this name. */
static bool is_unchanged(kp_memory *memory, const function_entry *function, const char *name) {
    PyCodeObject code;
    char name_now[4 * MAX_NAME_LENGTH + 1];
    kprof_memory_reset(memory, memory->thread_id);
    return read_code(memory, function->address, &code) && !is_freed(&code) &&
           is_entry_for(function, &code) &&
           read_string(memory, code.co_qualname, name_now, false) && strcmp(name, name_now) == 0;
}

/* Fills in an entry's lines, and returns its label or 0. Once a code object is freed, other objects
 * take the memory of its name and its line table. So it must be alive before and after the read. */
static uint32_t read_function(kp_memory *memory, const PyCodeObject *code,
                              function_entry *function) {
    char name[4 * MAX_NAME_LENGTH + 1], path[4 * MAX_NAME_LENGTH + 1];
    kprof_memory_reset(memory, memory->thread_id); /* a cached page may be older than the object */
    if (!read_string(memory, code->co_qualname, name, false) ||
        !read_string(memory, code->co_filename, path, true) ||
        !read_lines(memory, code, function) || !is_unchanged(memory, function, name))
        return 0;
    uint32_t file = kprof_label(KP_SOURCE_FILE, 0, KP_NO_TEXT, kp_text_of(path), 0);
    if (!file) return 0;
    return kprof_label(KP_FUNCTION, file << KP_FUNCTION_FILE_SHIFT | file_flags(path),
                       kp_text_of(name), KP_NO_TEXT, (uint32_t)code->co_firstlineno);
}

static uint32_t describe(kp_memory *memory, kp_python_frame frame, uint32_t *line) {
    enum { INSTRUCTION_SIZE = 2 };
    PyCodeObject code;
    uintptr_t address = code_address(frame);
    if (!read_code(memory, address, &code)) return 0;
    /* From Python 3.13, a hidden frame lies below `__init__`. Its code has no traceable part. */
    if (code._co_firsttraceable >= code.ob_base.ob_size) return 0;

    function_entry *function = &functions[(address * KP_HASH_FACTOR >> 32) % CACHED_FUNCTIONS];
    if (!function->label || function->address != address || !is_entry_for(function, &code)) {
        if (is_freed(&code)) return 0;
        free(function->lines);
        *function = (function_entry){
            .address = address,
            .qualname = code.co_qualname,
            .filename = code.co_filename,
            .linetable = code.co_linetable,
            .first_line = code.co_firstlineno,
        };
        function->label = read_function(memory, &code, function);
    }
    if (!function->label) return 0;

    uintptr_t offset = frame.instruction - bytecode_address(memory, frame, &code);
    bool has_not_started = offset == (uintptr_t)-INSTRUCTION_SIZE; /* before Python 3.13 */
    size_t index = has_not_started ? 0 : offset / INSTRUCTION_SIZE;
    if (index >= function->instruction_count) return 0; /* the address holds other code by now */
    *line = function->lines[index];
    return function->label;
}

const kp_interpreter python_interpreter = {
    current_state, read_stack, list_threads, describe, read_indexed_track,
};

#endif
