/* Reading DWARF call frame information (DWARF 5, section 6.4; for .eh_frame, the Linux Standard
 * Base, section 10.6). Each function has a frame description entry (FDE), which refers to a common
 * information entry (CIE). Both hold instructions that say where the caller's frame is.
 *
 * Only the stack pointer, rbp and the return address are followed. This runs in a signal handler,
 * where libgcc's unwinder can deadlock with a C++ exception. */
#include "sampling.h"
#if KP_HAS_SAMPLER

enum {
    /* These three keep an operand in their low six bits. */
    CFA_ADVANCE_LOC = 0x40, CFA_OFFSET = 0x80, CFA_RESTORE = 0xC0,

    CFA_NOP = 0x00, CFA_ADVANCE_LOC1 = 0x02, CFA_ADVANCE_LOC2 = 0x03, CFA_ADVANCE_LOC4 = 0x04,
    CFA_OFFSET_EXTENDED = 0x05, CFA_RESTORE_EXTENDED = 0x06, CFA_UNDEFINED = 0x07,
    CFA_SAME_VALUE = 0x08, CFA_REGISTER = 0x09, CFA_REMEMBER_STATE = 0x0A,
    CFA_RESTORE_STATE = 0x0B, CFA_DEF_CFA = 0x0C, CFA_DEF_CFA_REGISTER = 0x0D,
    CFA_DEF_CFA_OFFSET = 0x0E, CFA_DEF_CFA_EXPRESSION = 0x0F, CFA_EXPRESSION = 0x10,
    CFA_OFFSET_EXTENDED_SF = 0x11, CFA_VAL_EXPRESSION = 0x16, CFA_GNU_ARGS_SIZE = 0x2E,
};
enum { OP_DEREF = 0x06, OP_BREG0 = 0x70, OP_BREG15 = 0x7F };
/* The low four bits of a pointer encoding give its format. */
enum { POINTER_FORMAT = 0x0F, UDATA2 = 2, UDATA4 = 3, SDATA2 = 0x0A, SDATA4 = 0x0B };
enum { HEADER_TABLE_ENCODING = 0x3B }; /* 32-bit offsets from the header; every linker uses it */
enum { MAX_REMEMBERED = 4, MAX_ENTRY_SIZE = 1 << 20 };

/* A position in the tables. After a failed read, `failed` stays set and reads give 0. */
typedef struct {
    kp_memory *memory;
    uintptr_t address, end;
    bool failed;
} cursor;

typedef struct {
    uint64_t code_alignment;
    int64_t data_alignment;
    unsigned pointer_size; /* of the addresses in its FDEs */
    bool has_augmentation_data;
    cursor instructions;
} common_entry;

static uint64_t read_fixed(cursor *from, unsigned size) {
    uint64_t value = 0;
    if (!from->failed && !kprof_memory_read(from->memory, from->address, &value, size))
        from->failed = true;
    from->address += size;
    return from->failed ? 0 : value;
}

static uint64_t read_leb128(cursor *from, bool is_signed) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 63; shift += 7) {
        uint64_t byte = read_fixed(from, 1);
        value |= (byte & 0x7F) << shift;
        if (byte & 0x80) continue;
        return is_signed && byte & 0x40 ? value | UINT64_MAX << (shift + 7) : value;
    }
    from->failed = true;
    return 0;
}

static uint64_t read_unsigned(cursor *from) { return read_leb128(from, false); }

static int64_t read_signed(cursor *from) { return (int64_t)read_leb128(from, true); }

/* Returns a cursor for the entry at `address`, just after its length. */
static cursor open_entry(kp_memory *memory, uintptr_t address) {
    cursor entry = {.memory = memory, .address = address};
    uint64_t length = read_fixed(&entry, 4);
    entry.end = entry.address + length;
    entry.failed |= length > MAX_ENTRY_SIZE;
    return entry;
}

/* Returns a cursor for a block that starts with its length, and moves `from` past the block. */
static cursor read_block(cursor *from) {
    uint64_t length = read_unsigned(from);
    from->failed |= length > MAX_ENTRY_SIZE;
    cursor block = *from;
    block.end = from->address += length;
    return block;
}

static unsigned pointer_size(uint64_t encoding) {
    switch (encoding & POINTER_FORMAT) {
    case UDATA2: case SDATA2: return 2;
    case UDATA4: case SDATA4: return 4;
    default: return 8;
    }
}

static bool read_common_entry(kp_memory *memory, uintptr_t address, common_entry *common) {
    cursor entry = open_entry(memory, address);
    entry.address += 4; /* its id */
    uint64_t version = read_fixed(&entry, 1);
    char augmentation[8] = "";
    for (size_t i = 0; (augmentation[i] = (char)read_fixed(&entry, 1)); i++)
        if (i + 1 == sizeof augmentation) return false;
    if (version >= 4) entry.address += 2; /* the sizes of an address and a segment selector */
    common->code_alignment = read_unsigned(&entry);
    common->data_alignment = read_signed(&entry);
    read_unsigned(&entry); /* the return address's register */
    common->pointer_size = 8;
    common->has_augmentation_data = augmentation[0] == 'z';
    if (common->has_augmentation_data) {
        cursor data = read_block(&entry);
        for (const char *letter = augmentation + 1; *letter; letter++) {
            unsigned size = pointer_size(read_fixed(&data, 1)); /* R, P and L start with this */
            if (*letter == 'R') common->pointer_size = size;
            if (*letter == 'P') data.address += size;
        }
    }
    common->instructions = entry;
    return !entry.failed;
}

/* Accepts the expressions of functions that realign the stack: a register plus an offset, which
 * may then be dereferenced. Any other leaves the CFA unknown. */
static void set_cfa_expression(kp_unwind_rule *rule, cursor expression) {
    uint64_t operation = read_fixed(&expression, 1);
    rule->cfa_offset = (int32_t)read_signed(&expression);
    rule->cfa_is_indirect =
        expression.address < expression.end && read_fixed(&expression, 1) == OP_DEREF;
    bool is_known = operation >= OP_BREG0 && operation <= OP_BREG15 &&
                    expression.address == expression.end;
    rule->cfa_register = is_known ? (int8_t)(operation - OP_BREG0) : -1;
}

static void set_saved(kp_unwind_rule *rule, uint64_t number, uint8_t location, uint64_t offset) {
    if (number != KP_DWARF_RBP) return;
    rule->rbp_location = location;
    rule->rbp_offset = (int32_t)offset;
}

/* Applies an instruction that says where a register or the CFA is. Returns false for others. */
static bool apply(unsigned operation, cursor *from, const common_entry *common,
                  kp_unwind_rule *rule) {
    uint64_t number = operation & 0x3F, scale = (uint64_t)common->data_alignment;
    if (operation >= CFA_OFFSET) operation &= 0xC0;
    else if (operation == CFA_NOP) return true;
    else if (operation != CFA_DEF_CFA_EXPRESSION) number = read_unsigned(from);

    switch (operation) {
    case CFA_OFFSET:
    case CFA_OFFSET_EXTENDED:
        set_saved(rule, number, KP_RBP_AT_CFA, read_unsigned(from) * scale);
        return true;
    case CFA_OFFSET_EXTENDED_SF:
        set_saved(rule, number, KP_RBP_AT_CFA, (uint64_t)read_signed(from) * scale);
        return true;
    case CFA_EXPRESSION: {
        cursor expression = read_block(from);
        if (read_fixed(&expression, 1) == OP_BREG0 + KP_DWARF_RBP)
            set_saved(rule, number, KP_RBP_AT_RBP, (uint64_t)read_signed(&expression));
        return true;
    }
    case CFA_RESTORE:
    case CFA_RESTORE_EXTENDED:
    case CFA_SAME_VALUE:
        set_saved(rule, number, KP_RBP_UNCHANGED, 0);
        return true;
    case CFA_UNDEFINED:
        rule->is_outermost |= number == KP_DWARF_RETURN_ADDRESS;
        return true;
    case CFA_REGISTER:
        read_unsigned(from);
        return true;
    case CFA_VAL_EXPRESSION:
        read_block(from);
        return true;
    case CFA_GNU_ARGS_SIZE:
        return true;
    case CFA_DEF_CFA:
    case CFA_DEF_CFA_REGISTER:
        if (operation == CFA_DEF_CFA) rule->cfa_offset = (int32_t)read_unsigned(from);
        rule->cfa_register = number < KP_DWARF_RETURN_ADDRESS ? (int8_t)number : -1;
        rule->cfa_is_indirect = false;
        return true;
    case CFA_DEF_CFA_OFFSET:
        rule->cfa_offset = (int32_t)number;
        return true;
    case CFA_DEF_CFA_EXPRESSION:
        set_cfa_expression(rule, read_block(from));
        return true;
    default:
        return false;
    }
}

/* Runs instructions until they reach the row for `address`, and narrows the rule to that row. */
static bool run(cursor from, const common_entry *common, uintptr_t address, kp_unwind_rule *rule) {
    kp_unwind_rule remembered[MAX_REMEMBERED];
    unsigned depth = 0;
    while (from.address < from.end && !from.failed) {
        unsigned operation = (unsigned)read_fixed(&from, 1);
        uint64_t advance = 0;
        if ((operation & 0xC0) == CFA_ADVANCE_LOC) {
            advance = operation & 0x3F;
        } else if (operation >= CFA_ADVANCE_LOC1 && operation <= CFA_ADVANCE_LOC4) {
            advance = read_fixed(&from, 1u << (operation - CFA_ADVANCE_LOC1));
        } else if (operation == CFA_REMEMBER_STATE) {
            if (depth == MAX_REMEMBERED) return false;
            remembered[depth++] = *rule;
        } else if (operation == CFA_RESTORE_STATE) {
            if (!depth) return false;
            remembered[--depth].start = rule->start;
            *rule = remembered[depth];
        } else if (!apply(operation, &from, common, rule)) {
            return false;
        }
        uintptr_t next_row = rule->start + advance * common->code_alignment;
        if (next_row > address) {
            rule->end = next_row;
            break;
        }
        rule->start = next_row;
    }
    return !from.failed;
}

/* Where one function's entries are. A `size` of 0 means that it is to be read from the FDE. */
typedef struct {
    uintptr_t start, size, fde, cie;
    uintptr_t next_start; /* of the next function in a library's table, or 0 */
} function_entries;

/* Searches the sorted table in a library's .eh_frame_hdr for the last function up to `address`. */
static bool find_in_library(kp_memory *memory, uintptr_t header_address, uintptr_t address,
                            function_entries *function) {
    struct {
        uint8_t version, pointer_encoding, count_encoding, table_encoding;
        int32_t eh_frame;
        uint32_t count;
    } header;
    struct {
        int32_t start, fde;
    } entry;
    if (!kprof_memory_read(memory, header_address, &header, sizeof header)) return false;
    if (header.table_encoding != HEADER_TABLE_ENCODING) return false;
    for (size_t low = 0, high = header.count; low < high;) {
        size_t middle = (low + high) / 2;
        uintptr_t entry_address = header_address + sizeof header + middle * sizeof entry;
        if (!kprof_memory_read(memory, entry_address, &entry, sizeof entry)) return false;
        if (header_address + (uintptr_t)entry.start > address) {
            function->next_start = header_address + (uintptr_t)entry.start;
            high = middle;
            continue;
        }
        function->start = header_address + (uintptr_t)entry.start;
        function->fde = header_address + (uintptr_t)entry.fde;
        low = middle + 1;
    }
    uint32_t distance_to_cie;
    if (!function->fde || !kprof_memory_read(memory, function->fde + 4, &distance_to_cie, 4))
        return false;
    function->cie = function->fde + 4 - distance_to_cie;
    return true;
}

static bool find_in_object(const kp_module *module, uintptr_t address, function_entries *function) {
    uintptr_t file = (uintptr_t)module->object.bytes;
    for (size_t i = 0; i < module->entry_count; i++) {
        kp_unwind_entry entry = module->entries[i];
        uintptr_t start = module->base + entry.start;
        if (address - start >= entry.size) continue;
        *function = (function_entries){start, entry.size, file + entry.fde, file + entry.cie, 0};
        return true;
    }
    return false;
}

bool kp_dwarf_rule(kp_memory *memory, uint32_t module_number, uintptr_t address,
                   kp_unwind_rule *rule) {
    const kp_module *module = kp_module_at(module_number);
    function_entries function = {0};
    common_entry common;
    bool found = module->path ? find_in_library(memory, module->eh_frame_header, address, &function)
                              : find_in_object(module, address, &function);
    if (!found || !read_common_entry(memory, function.cie, &common)) return false;

    cursor description = open_entry(memory, function.fde);
    description.address += 4 + common.pointer_size; /* its CIE and its start, which are known */
    uint64_t size = read_fixed(&description, common.pointer_size);
    if (common.has_augmentation_data) read_block(&description);
    if (function.size) size = function.size;
    if (description.failed) return false;
    if (address - function.start >= size) {
        /* Assembly, such as a BLAS kernel, may have no entry. One rule covers all of it, or each of
         * its samples would search the table again. */
        *rule = (kp_unwind_rule){
            .start = function.start + size,
            .end = function.next_start,
            .function.module = module_number,
            .cfa_register = -1,
            .is_gap = true,
        };
        return function.next_start;
    }

    *rule = (kp_unwind_rule){
        .start = function.start,
        .end = function.start + size,
        .function = {module_number, (uint32_t)(function.start - module->base)},
        .cfa_register = -1,
    };
    if (!run(common.instructions, &common, address, rule) ||
        !run(description, &common, address, rule))
        rule->cfa_register = -1;
    return true;
}

#endif
