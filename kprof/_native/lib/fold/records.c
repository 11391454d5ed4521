/* Adding each record to the totals, by the rules that the analysis has for its kind. */
#include "totals.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(KP_MAX_OPEN_LAUNCHES <= KP_MAX_FOLDED_THREADS, "kp_recent_ids is too small");

/* The columns of a KP_ENTRY_FIELD_VALUES: how many values of a field a node has counted. */
typedef struct {
    int64_t node, tag, count;
} field_values_entry;

/* The columns of a KP_ENTRY_SPACE_NAME, whose value is the first label with that memory space, and
 * of a KP_ENTRY_METADATA, whose value is the hash of the key's latest text. */
typedef struct {
    int64_t name_hash, value;
} named_entry;

bool kp_totals_init(kp_totals *totals, int64_t start_ns, bool paused) {
    if (!kp_table_init(&totals->table)) return false;
    totals->start_ns = start_ns;
    totals->process = kp_entry_get(&totals->table, KP_ENTRY_PROCESS, NULL, 0);
    totals->process->last_ns = start_ns;
    totals->process->paused = paused;
    return kp_spans_init(totals);
}

void kp_totals_free(kp_totals *totals) {
    kp_spans_free(totals);
    kp_table_free(&totals->table);
    free(totals->labels);
    free(totals->pauses.list);
}

int64_t kp_use_id(kp_recent_ids *recent, uint32_t id, uint32_t limit) {
    uint32_t place = recent->count; /* counted from 1, or 0 if the list lacks the id */
    while (place && recent->ids[place - 1] != id) place--;
    int64_t oldest = -1;
    if (!place && recent->count == limit) {
        oldest = recent->ids[0];
        place = 1;
    }
    if (place) {
        memmove(&recent->ids[place - 1], &recent->ids[place], (recent->count - place) * sizeof id);
        recent->count--;
    }
    recent->ids[recent->count++] = id;
    return oldest;
}

static void tally(kp_totals *totals, uint32_t node, uint8_t kind, uint32_t tag, int64_t value,
                  int64_t amount) {
    kp_tally_entry *entry =
        kp_entry_get(&totals->table, KP_ENTRY_TALLY, KP_KEY(node, kind, tag, value));
    entry->count++;
    kp_add_wide(&entry->sum_low, &entry->sum_high, kp_max(amount, 0));
}

static void count_field_value(kp_totals *totals, uint32_t node, uint32_t tag, int64_t value) {
    if (!kp_entry_find(&totals->table, KP_ENTRY_TALLY, KP_KEY(node, KP_BEGIN, tag, value))) {
        field_values_entry *distinct =
            kp_entry_get(&totals->table, KP_ENTRY_FIELD_VALUES, KP_KEY(node, tag));
        if (distinct->count == KP_MAX_FIELD_VALUES) return;
        distinct->count++;
    }
    tally(totals, node, KP_BEGIN, tag, value, 0);
}

static void begin(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    uint32_t node = kp_fold_begin(totals, context, record);
    for (unsigned i = 1; i < kp_length_of(record); i++) {
        uint32_t tag = kp_ref_of(&record[i]);
        int64_t value = (int64_t)record[i].value;
        if (value < 0) continue;
        if (tag == KP_FIELD_BYTES || tag == KP_FIELD_FLOPS)
            tally(totals, node, KP_BEGIN, tag, 0, value);
        else if (tag == KP_FIELD_DST || tag == KP_FIELD_SRC)
            count_field_value(totals, node, tag, kp_facts_of(totals, (uint64_t)value).space);
        else if (tag == KP_FIELD_IMPLICIT || tag == KP_FIELD_GRID || tag == KP_FIELD_BLOCK)
            count_field_value(totals, node, tag, value);
    }
}

static void start_section(kp_totals *totals, const kp_fold_context *context,
                          const kp_slot *record) {
    int64_t section = kp_field_of(record, KP_FIELD_SECTION);
    kp_open_section_entry *entry =
        kp_entry_get(&totals->table, KP_ENTRY_OPEN_SECTION, KP_KEY(section));
    *entry = (kp_open_section_entry){
        .section = section, .label = kp_ref_of(record), .flags = kp_flags_of(record),
        .start_ns = context->time_ns, .track = context->track, .thread = context->thread,
    };
    totals->process->open_count++;
    totals->process->open_sections++;
}

static void stop_section(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    int64_t section = kp_field_of(record, KP_FIELD_SECTION);
    void *entry = kp_entry_find(&totals->table, KP_ENTRY_OPEN_SECTION, KP_KEY(section));
    if (entry) kp_entry_remove(&totals->table, entry);
    totals->process->open_count--;
    totals->process->open_sections--;
    kp_fold_unnested_span(totals, context, record);
}

/* Adds a track's open launch, if it has one, to the sums of its loop. */
static void close_launch(kp_table *table, int64_t track) {
    kp_open_launch_entry *launch = kp_entry_find(table, KP_ENTRY_OPEN_LAUNCH, KP_KEY(track));
    if (!launch) return;
    /* The idle time tells the size of the team, which counts the workers that never ran. */
    int64_t team_size = (launch->idle_ns + launch->busy_ns) / kp_max(launch->slowest_ns, 1);
    kp_loop_entry *loop = kp_entry_get(table, KP_ENTRY_LOOP, KP_KEY(launch->node));
    loop->idle_ns += launch->idle_ns;
    loop->slowest_ns += launch->slowest_ns;
    loop->slowest_work_ns += launch->slowest_work_ns;
    loop->mean_work_ns += launch->work_ns / kp_max(team_size, 1);
    kp_entry_remove(table, launch);
}

/* Starts a launch of a loop on a track, in place of the track's previous one. */
static kp_open_launch_entry *open_launch(kp_totals *totals, uint32_t track, uint32_t label) {
    close_launch(&totals->table, track);
    int64_t oldest = kp_use_id(&totals->launching_tracks, track, KP_MAX_OPEN_LAUNCHES);
    if (oldest >= 0) close_launch(&totals->table, oldest);
    kp_open_launch_entry *launch =
        kp_entry_get(&totals->table, KP_ENTRY_OPEN_LAUNCH, KP_KEY(track));
    launch->node = kp_unnested_node(totals, label);
    return launch;
}

static void add_loop_worker(kp_totals *totals, uint32_t track, const kp_slot *record) {
    int64_t busy_ns = kp_max(kp_field_of(record, KP_FIELD_BUSY), 0);
    int64_t work_ns = kp_max(busy_ns - kp_max(kp_field_of(record, KP_FIELD_PREEMPTED), 0), 0);
    uint32_t node = kp_unnested_node(totals, kp_ref_of(record));
    uint32_t thread = kp_thread_key(totals, (uint32_t)kp_field_of(record, KP_FIELD_THREAD));
    tally(totals, node, KP_LOOP_WORKER, KP_FIELD_BUSY, thread, busy_ns);
    kp_open_launch_entry *launch =
        kp_entry_find(&totals->table, KP_ENTRY_OPEN_LAUNCH, KP_KEY(track));
    if (!launch) launch = open_launch(totals, track, kp_ref_of(record));
    kp_entry_touch(&totals->table, launch);
    launch->busy_ns += busy_ns;
    launch->work_ns += work_ns;
    launch->slowest_ns = kp_max(launch->slowest_ns, busy_ns);
    launch->slowest_work_ns = kp_max(launch->slowest_work_ns, work_ns);
}

void kp_fold_timed(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    uint8_t kind = kp_kind_of(record), origin = kp_flags_of(record) & KP_ORIGIN_MASK;
    uint32_t label = kp_ref_of(record);
    if (kind != KP_STACK_SAMPLE) kp_cover_until(totals, context->time_ns);
    switch (kind) {
    case KP_BEGIN:
        kp_divide_hook_time(totals, context);
        begin(totals, context, record);
        break;
    case KP_END:
        kp_divide_hook_time(totals, context);
        kp_fold_end(totals, context, record);
        break;
    case KP_MARK:
    case KP_STRAY_POP:
        tally(totals, kp_enclosing_node(totals, context, context->path), kind, origin, label, 0);
        break;
    case KP_SECTION_START:
        start_section(totals, context, record);
        break;
    case KP_SECTION_STOP:
        stop_section(totals, context, record);
        break;
    case KP_PAUSE:
    case KP_RESUME:
        totals->process->paused = kind == KP_PAUSE;
        break;
    case KP_LOOP_END:
        kp_fold_unnested_span(totals, context, record);
        open_launch(totals, context->track, label)->idle_ns =
            kp_max(kp_field_of(record, KP_FIELD_IDLE), 0);
        break;
    case KP_LOOP_WORKER:
        add_loop_worker(totals, context->track, record);
        break;
    case KP_ALLOCATE:
    case KP_DEALLOCATE:
    case KP_RENAME:
        totals->process->array_allocations += kind == KP_ALLOCATE && origin == KP_BEGIN_NATIVE;
        kp_fold_block(totals, record, kp_enclosing_node(totals, context, context->path),
                      context->time_ns);
        break;
    case KP_DEVICE_TIME:
        tally(totals, KP_ROOT_NODE, kind, KP_FIELD_BUSY, label, kp_field_of(record, KP_FIELD_BUSY));
        break;
    case KP_SAMPLE:
        kp_fold_hook_sample(totals, context, label);
        break;
    case KP_STACK_SAMPLE:
        kp_fold_stack_sample(totals, context, record);
        break;
    }
}

/* Returns a byte of the text in the slots that continue a record. */
static uint8_t text_byte(const kp_slot *record, size_t index) {
    const uint8_t *slot = (const uint8_t *)&record[1 + index / KP_TEXT_PER_SLOT];
    return slot[sizeof *record - KP_TEXT_PER_SLOT + index % KP_TEXT_PER_SLOT];
}

/* Returns the FNV-1a hash of a record's first string, or of its second. Strings are compared by
 * these 64 bits alone, so that the fold need not store them. */
static int64_t hash_string(const kp_slot *record, bool second) {
    uint32_t sizes[2];
    for (size_t i = 0; i < sizeof sizes; i++) ((uint8_t *)sizes)[i] = text_byte(record, i);
    size_t start = sizeof sizes + (second ? sizes[0] : 0);
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < sizes[second]; i++)
        hash = (hash ^ text_byte(record, start + i)) * 0x100000001B3;
    return (int64_t)hash;
}

/* Returns the facts of a label for the caller to fill in, or NULL if the fold has met it before. */
static kp_label_facts *add_label(kp_totals *totals, uint32_t id) {
    kp_label_facts *labels = kp_grow_array(&totals->table, totals->labels, &totals->label_capacity,
                                           id + 1, sizeof *labels);
    if (!labels) return NULL;
    totals->labels = labels;
    if (labels[id].is_kept) return NULL;
    labels[id].is_kept = true;
    return &labels[id];
}

/* Returns whether the label is new. */
static bool define_label(kp_totals *totals, const kp_slot *record) {
    kp_label_facts *facts = add_label(totals, kp_ref_of(record));
    if (!facts) return false;
    facts->is_compile = kp_flags_of(record) == KP_COMPILE;
    if (kp_flags_of(record) == KP_MEMORY) {
        int64_t name_hash = hash_string(record, true);
        named_entry *space = kp_entry_get(&totals->table, KP_ENTRY_SPACE_NAME, KP_KEY(name_hash));
        if (!space->value) space->value = kp_ref_of(record);
        facts->space = (uint32_t)space->value;
    }
    return true;
}

/* Returns whether any of the stacks that a KP_STACKS record defines is new. */
static bool define_stacks(kp_totals *totals, const kp_slot *record) {
    uint32_t id = kp_ref_of(record);
    bool is_new = add_label(totals, id);
    size_t text_size = (size_t)(kp_length_of(record) - 1) * KP_TEXT_PER_SLOT;
    for (size_t at = 0; at < text_size; at += KP_FRAME_ID_BYTES) {
        bool has_frame = false;
        for (size_t i = 0; i < KP_FRAME_ID_BYTES; i++) has_frame |= text_byte(record, at + i) != 0;
        if (!has_frame) break;
        is_new |= add_label(totals, ++id) != NULL;
    }
    return is_new;
}

/* Returns whether the value differs from its key's last one. */
static bool set_metadata(kp_totals *totals, const kp_slot *record) {
    int64_t key_hash = hash_string(record, false), value_hash = hash_string(record, true);
    named_entry *latest = kp_entry_get(&totals->table, KP_ENTRY_METADATA, KP_KEY(key_hash));
    if (latest->value == value_hash) return false;
    latest->value = value_hash;
    return true;
}

bool kp_fold_untimed(kp_totals *totals, kp_fold_context *context, const kp_slot *record) {
    switch (kp_kind_of(record)) {
    case KP_CONTEXT:
        context->track = (uint32_t)record->value;
        context->thread = (uint32_t)(record->value >> 32);
        context->path = kp_ref_of(record);
        context->open_spans = NULL;
        return false;
    case KP_LABEL:
        return define_label(totals, record);
    case KP_STACKS:
        return define_stacks(totals, record);
    case KP_META:
        return set_metadata(totals, record);
    default:
        return kp_kind_of(record) == KP_ATTACHMENT;
    }
}
