/* Folding allocations, by the rules of kprof/analysis/memory/ledger.py. */
#include "totals.h"

/* The columns of a KP_ENTRY_MEMORY_SHIFT, which has the shift of a memory space's history. */
typedef struct {
    int64_t space, shift;
} shift_entry;

static void free_block(kp_table *table, kp_space_entry *space, kp_live_block_entry *block) {
    space->live_bytes -= block->size;
    if (block->serial <= space->peak_serial) {
        int64_t label = block->new_label ? block->new_label : block->label;
        int64_t stack = block->new_label ? 0 : block->stack;
        kp_freed_since_peak_entry *freed =
            kp_entry_get(table, KP_ENTRY_FREED_SINCE_PEAK, KP_KEY(label, stack, block->node));
        if (freed->peak_serial != space->peak_serial) freed->bytes = 0; /* from a lower peak */
        freed->peak_serial = space->peak_serial;
        freed->bytes += block->size;
    }
    kp_entry_remove(table, block);
}

static void allocate_block(kp_table *table, kp_space_entry *space, const kp_slot *record,
                           uint32_t node, int64_t time_ns) {
    int64_t address = kp_field_of(record, KP_FIELD_ADDRESS);
    int64_t size = kp_max(kp_field_of(record, KP_FIELD_BYTES), 0);
    int64_t stack = kp_max(kp_field_of(record, KP_FIELD_NATIVE_STACK), 0);
    kp_live_block_entry *block =
        kp_entry_get(table, KP_ENTRY_LIVE_BLOCK, KP_KEY(space->space, address));
    *block = (kp_live_block_entry){
        .space = space->space, .address = address, .size = size, .label = kp_ref_of(record),
        .stack = stack, .node = node, .serial = space->records, .time_ns = time_ns,
    };
    kp_site_entry *site =
        kp_entry_get(table, KP_ENTRY_SITE, KP_KEY(kp_ref_of(record), stack, node));
    if (!site->allocations++) site->first_ns = time_ns;
    kp_add_wide(&site->bytes_low, &site->bytes_high, size);
    space->live_bytes += size;
    if (space->live_bytes > space->peak_bytes) {
        space->peak_bytes = space->live_bytes;
        space->peak_serial = space->records;
    }
}

static void add_point(kp_totals *totals, int64_t space, int64_t shift, int64_t time_ns,
                      int64_t highest, int64_t last) {
    int64_t index = (time_ns - totals->start_ns) >> shift;
    kp_memory_history_entry *interval =
        kp_entry_get(&totals->table, KP_ENTRY_MEMORY_HISTORY, KP_KEY(space, shift, index));
    interval->time_ns = time_ns;
    interval->highest = kp_max(interval->highest, highest);
    interval->last = last;
}

static void extend_history(kp_totals *totals, int64_t space, int64_t time_ns, int64_t live_bytes) {
    kp_table *table = &totals->table;
    shift_entry *state = kp_entry_get(table, KP_ENTRY_MEMORY_SHIFT, KP_KEY(space));
    int64_t shift = state->shift, elapsed_ns = time_ns - totals->start_ns;
    if (!shift || elapsed_ns >> shift >= KP_HISTORY_INTERVALS) {
        int64_t old_shift = shift;
        shift = state->shift = kp_history_shift(elapsed_ns);
        for (int64_t index = 0; index < KP_HISTORY_INTERVALS; index++) {
            kp_memory_history_entry *old =
                kp_entry_find(table, KP_ENTRY_MEMORY_HISTORY, KP_KEY(space, old_shift, index));
            if (!old) continue;
            add_point(totals, space, shift, old->time_ns, old->highest, old->last);
            kp_entry_remove(table, old);
        }
    }
    add_point(totals, space, shift, time_ns, live_bytes, live_bytes);
}

void kp_fold_block(kp_totals *totals, const kp_slot *record, uint32_t node, int64_t time_ns) {
    kp_table *table = &totals->table;
    int64_t space_id = kp_facts_of(totals, kp_ref_of(record)).space;
    kp_space_entry *space = kp_entry_get(table, KP_ENTRY_SPACE, KP_KEY(space_id));
    if (!space->records) space->peak_serial = -1;
    int64_t address = kp_field_of(record, KP_FIELD_ADDRESS);
    kp_live_block_entry *block =
        kp_entry_find(table, KP_ENTRY_LIVE_BLOCK, KP_KEY(space_id, address));
    if (block && kp_kind_of(record) == KP_RENAME) {
        kp_entry_touch(table, block);
        block->new_label = kp_ref_of(record);
    } else if (block) {
        /* An allocation frees it too, since its deallocation may not have been recorded. */
        free_block(table, space, block);
    }
    if (kp_kind_of(record) == KP_ALLOCATE) allocate_block(table, space, record, node, time_ns);
    space->records++;
    extend_history(totals, space_id, time_ns, space->live_bytes);
}
