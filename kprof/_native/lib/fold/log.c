/* The log of entries and checkpoints, and the kept stream; see docs/internals/folded-format.md. */
#include "log.h"

#include "../hot.h"

enum {
    MAX_RETIRED_BYTES = 256 << 10,
    MIN_LOG_CHUNK = 16 << 10,
    /* A checkpoint saves at most this many unchanged entries for each that has changed. */
    REWRITES_PER_CHANGE = 3,
};

void kp_log_init(kp_log *log, kp_sink *sink) {
    *log = (kp_log){.sink = sink};
    log->saved.saved_before = log->saved.saved_after = &log->saved;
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
    while (wanted * 32 <= special->chunks.bytes) wanted *= 2;
    if (!kp_has_room_for_chunk(log->sink, needed)) free_retired(log, 0);
    /* These streams' chunks have their position where others have the time of a record. */
    kp_chunk *chunk =
        kp_chunk_start(log->sink, stream, needed, wanted < max_size ? wanted : max_size,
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
        if (columns[i])
            kp_append_slot(stream, kp_slot_head(KP_FIELD, 0, 0, i), (uint64_t)columns[i]);
    kp_commit(stream);
    return true;
}

static bool save_entry(kp_log *log, kp_entry_header *header) {
    bool was_saved = header->saved_slots;
    if (was_saved) {
        header->saved_before->saved_after = header->saved_after;
        header->saved_after->saved_before = header->saved_before;
        log->saved_bytes -= header->saved_slots * sizeof(kp_slot);
        header->saved_slots = 0;
    }
    if (header->type == KP_EMPTY_ENTRY || header->type >= KP_FIRST_UNSAVED_TYPE)
        return !was_saved || put_columns(log, KP_ENTRY, KP_EMPTY_ENTRY, header->number, KP_KEY(0));

    uint64_t old_slot_count = log->entries.slot_count;
    const int64_t *columns = (const int64_t *)(header + 1);
    if (!put_columns(log, KP_ENTRY, header->type, header->number, columns, KP_MAX_COLUMNS))
        return false;
    header->saved_slots = (uint8_t)(log->entries.slot_count - old_slot_count);
    header->saved_position = (uint32_t)log->entries.chunks.last->position;
    header->saved_after = &log->saved;
    header->saved_before = log->saved.saved_before;
    header->saved_before->saved_after = log->saved.saved_before = header;
    log->saved_bytes += header->saved_slots * sizeof(kp_slot);
    return true;
}

/* Returns the log's first chunk that is needed, searching from `first`. It adds the sizes of those
 * that it passes to `*unneeded_bytes`. */
static const kp_chunk *first_needed_chunk(const kp_log *log, const kp_chunk *first,
                                          uint64_t *unneeded_bytes) {
    const kp_entry_header *oldest =
        log->saved.saved_after; /* there is always the process's entry */
    for (; (uint32_t)first->position != oldest->saved_position; first = first->next)
        *unneeded_bytes += first->size;
    return first;
}

void kp_log_begin_checkpoint(kp_log *log, const kp_table *table) {
    log->is_saving = true;
    log->rewrites_left = REWRITES_PER_CHANGE * table->changed_count;
}

bool kp_log_continue_checkpoint(kp_log *log, kp_table *table, uint64_t reserve,
                                int64_t *work_left) {
    for (kp_entry_header *header; (header = table->changed); table->changed_count--) {
        if (*work_left <= 0) return true;
        *work_left -= KP_WORK_PER_ENTRY;
        if (!save_entry(log, header)) return false;
        header->is_changed = false;
        table->changed = header->next_changed;
    }
    /* While the log is over 1.5 times the size of the totals, save again the entries that keep its
     * oldest chunks in use. */
    const kp_chunk_queue *chunks = &log->entries.chunks;
    const kp_chunk *first_needed = chunks->first;
    for (uint64_t unneeded_bytes = 0;; log->rewrites_left--) {
        first_needed = first_needed_chunk(log, first_needed, &unneeded_bytes);
        bool is_long =
            chunks->bytes - unneeded_bytes - chunks->last->size > log->saved_bytes * 3 / 2;
        if (!is_long || !log->rewrites_left || kp_available_bytes(log->sink) <= reserve) break;
        if (*work_left <= 0) return true;
        *work_left -= KP_WORK_PER_ENTRY;
        if (!save_entry(log, log->saved.saved_after)) return false;
    }
    if (!put_columns(log, KP_CHECKPOINT, 0, 0,
                     KP_KEY((int64_t)first_needed->position, (int64_t)log->kept.slot_count)))
        return false;
    log->is_saving = false;

    while (log->entries.chunks.first != first_needed)
        kp_queue_push(&log->retired, kp_queue_pop(&log->entries.chunks));
    uint64_t share = log->sink->max_size / 16;
    free_retired(log, share < MAX_RETIRED_BYTES ? share : MAX_RETIRED_BYTES);
    return true;
}
