/* The log of entries and checkpoints, and the kept stream; see docs/internals/folded-format.md. */
#include "log.h"

#include "../hot.h"

enum {
    MAX_RETIRED_BYTES = 256 << 10,
    MIN_LOG_CHUNK = 16 << 10,
    MIN_REWRITES = 16,       /* of unchanged entries, at a checkpoint */
    SKIPS_PER_REWRITE = 4,   /* looking at an entry costs less than saving it */
};

void kp_log_init(kp_log *log, kp_sink *sink) {
    *log = (kp_log){.sink = sink, .sweep = 1};
    log->entries.stream.number = KP_LOG_STREAM;
    log->kept.stream.number = KP_KEPT_STREAM;
}

void kp_log_free(kp_log *log) {
    kp_queue_discard(&log->entries.chunks);
    kp_queue_discard(&log->kept.chunks);
    kp_queue_discard(&log->retired);
}

/* Allows retired chunks to be reused, until at most `bytes` of them are left. */
static void free_retired(kp_log *log, uint64_t bytes) {
    while (log->retired.bytes > bytes)
        kp_queue_push(&log->sink->free_chunks, kp_queue_pop(&log->retired));
}

/* Makes sure that a stream has space for `slots` more slots, starting a new chunk if necessary. */
static bool reserve(kp_log *log, kp_special_stream *special, size_t slots) {
    kp_stream *stream = &special->stream;
    special->slot_count += slots;
    if ((uintptr_t)stream->end - (uintptr_t)stream->next >= slots * sizeof(kp_slot)) return true;

    uint64_t needed = kp_size_for_slots(slots), max_size = kp_max_chunk_size(log->sink);
    uint64_t wanted = special == &log->entries ? MIN_LOG_CHUNK : KP_BLOCK;
    while (wanted * 16 <= special->chunks.bytes) wanted *= 2;
    if (!kp_has_room_for_chunk(log->sink, needed)) free_retired(log, 0);
    /* These streams' chunks have their position where others have the time of a record. */
    kp_chunk *chunk = kp_chunk_start(log->sink, stream, needed, wanted < max_size ? wanted : max_size,
                                     (int64_t)special->chunk_count);
    if (!chunk) return false;
    chunk->position = special->chunk_count++;
    if (special->chunks.last) kp_chunk_unmap(log->sink, special->chunks.last);
    kp_queue_push(&special->chunks, chunk);
    return true;
}

bool kp_log_keep(kp_log *log, const kp_slot *record, size_t length) {
    if (!reserve(log, &log->kept, length)) return false;
    for (size_t i = 0; i < length; i++)
        kp_append_slot(&log->kept.stream, record[i].head, record[i].value);
    kp_commit(&log->kept.stream);
    return true;
}

/* Appends a record with the first column as its value, and a field for each other but zeros. */
static bool put_columns(kp_log *log, uint8_t kind, uint8_t flags, uint32_t ref,
                        const int64_t *columns, uint32_t count) {
    size_t length = 1;
    for (uint32_t i = 1; i < count; i++) length += columns[i] != 0;
    if (!reserve(log, &log->entries, length)) return false;
    kp_stream *stream = &log->entries.stream;
    kp_append_slot(stream, kp_slot_head(kind, flags, length, ref), (uint64_t)columns[0]);
    for (uint32_t i = 1; i < count; i++)
        if (columns[i]) kp_append_slot(stream, kp_slot_head(KP_FIELD, 0, 0, i), (uint64_t)columns[i]);
    kp_commit(stream);
    return true;
}

static bool save_entry(kp_log *log, kp_entry_header *header) {
    bool was_in_log = header->is_in_log;
    header->is_in_log = header->type != KP_EMPTY_ENTRY && header->type < KP_FIRST_UNSAVED_TYPE;
    header->sweep = log->sweep;
    if (header->is_in_log)
        return put_columns(log, KP_ENTRY, header->type, header->number, (int64_t *)(header + 1),
                           KP_MAX_COLUMNS);
    return !was_in_log || put_columns(log, KP_ENTRY, KP_EMPTY_ENTRY, header->number, KP_KEY(0));
}

/* Saves again up to `limit` entries that have not been saved during this sweep. */
static bool continue_sweep(kp_log *log, const kp_table *table, uint32_t limit) {
    int64_t work_left = (int64_t)limit * SKIPS_PER_REWRITE;
    for (; log->next_in_sweep < table->count; log->next_in_sweep++) {
        if (work_left <= 0) return true;
        kp_entry_header *header = kp_table_at(table, log->next_in_sweep);
        bool is_due = header->is_in_log && header->sweep != log->sweep;
        if (is_due && !save_entry(log, header)) return false;
        work_left -= is_due ? SKIPS_PER_REWRITE : 1;
    }
    log->first_needed = log->sweep_start;
    log->sweep_start = log->entries.chunk_count - 1;
    log->next_in_sweep = 0;
    log->sweep++;
    return true;
}

bool kp_log_checkpoint(kp_log *log, kp_table *table) {
    uint32_t changed_count = table->changed_count;
    for (kp_entry_header *header; (header = table->changed); table->changed_count--) {
        if (!save_entry(log, header)) return false;
        header->is_changed = false;
        table->changed = header->next_changed;
    }
    /* The sweep keeps pace with the changes, so the log stays within a few times the totals' size. */
    if (!continue_sweep(log, table, changed_count + MIN_REWRITES)) return false;
    if (!put_columns(log, KP_CHECKPOINT, 0, 0,
                     KP_KEY((int64_t)log->first_needed, (int64_t)log->kept.slot_count)))
        return false;

    while (log->entries.chunks.first->position < log->first_needed)
        kp_queue_push(&log->retired, kp_queue_pop(&log->entries.chunks));
    uint64_t share = log->sink->max_size / 16;
    free_retired(log, share < MAX_RETIRED_BYTES ? share : MAX_RETIRED_BYTES);
    return true;
}
