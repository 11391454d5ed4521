/* Folding a file a little at a time, and releasing the chunks that are no longer needed.
 *
 * Whichever thread asks for more space does the work, while it holds kp_lock. It reads the other
 * threads' streams as a reader of the file would, up to their commit words, so they need not stop.
 * The streams are merged by time.
 *
 * Each call does a limited amount of work. A large checkpoint is spread over several calls, during
 * which nothing is folded. */
#include "log.h"
#include "totals.h"

#include <errno.h>
#include <stdlib.h>

enum {
    /* Chunks are released to keep some room for the totals: an eighth of the size limit, within
     * these bounds, and at most half of it. */
    MIN_HEADROOM = 256 << 10,
    MAX_HEADROOM = 16 << 20,
    /* A fold is due after this many bytes, which are then still in the processor's cache. */
    MAX_FOLD_INTERVAL = 64 << 10,
    CATCH_UP_FACTOR = 2, /* it reads this many times as much, until it has caught up */
    /* A checkpoint is made to release this many bytes. If many entries have changed, it waits for
     * more, so that saving them costs less than folding their records did. */
    MAX_RELEASED_BYTES = 384 << 10,
    RELEASED_BYTES_PER_CHANGED_ENTRY = 512,
    /* It is also made before the changed entries could fill the headroom. */
    HEADROOM_PER_CHANGED_ENTRY = 512,
    SLOTS_BETWEEN_CHECKS = 128, /* of whether a checkpoint is due */
};

/* How far a stream has been folded. The cursor is in the first of the stream's unfolded chunks. */
typedef struct {
    kp_chunk *chunk; /* NULL until the fold has entered that chunk */
    uint32_t slot;
    uint32_t stream;
    int64_t next_ns; /* its next record is not earlier than this */
    bool has_timed_record; /* whether the folded part of the chunk has one */
    bool has_moved;        /* since the last checkpoint */
    kp_fold_context context;
} cursor;

struct kp_folding {
    kp_sink *sink;
    kp_log log;
    kp_chunk_queue folded; /* the chunks that are wholly folded but not released, oldest first */
    cursor *cursors;       /* by the stream's number - 1 */
    cursor **heap;         /* those that have records to fold, by the time of the next one */
    uint32_t cursor_capacity, heap_capacity;
    kp_chunk *first_unreleased; /* the first in `folded` that the current checkpoint keeps */
    uint64_t given_bytes;       /* what the streams have been given to write since folding began */
    int64_t owed_slots;         /* how many should be folded, to keep up with that */
    int64_t work_left;          /* for the current call, in slots */
    uint64_t headroom;
    kp_totals totals;
};

static uint64_t headroom_of(const kp_sink *sink) {
    int64_t limit = (int64_t)(sink->max_size / 2);
    return (uint64_t)kp_min(kp_min(kp_max(limit / 4, MIN_HEADROOM), MAX_HEADROOM), limit);
}

/* Returns `bytes`, or less early in a file with only totals. So a short run gets a small file. */
static uint64_t ramped_up(const kp_folding *folding, uint64_t bytes) {
    if (!(folding->sink->flags & KP_FILE_TOTALS_ONLY)) return bytes;
    return (uint64_t)kp_min((int64_t)bytes,
                            kp_max((int64_t)folding->given_bytes / 8, KP_BLOCK / 4));
}

uint64_t kp_fold_interval(const kp_folding *folding) {
    return ramped_up(folding, (uint64_t)kp_min((int64_t)folding->headroom / 8, MAX_FOLD_INTERVAL));
}

void kp_fold_expect(kp_folding *folding, uint64_t bytes) {
    folding->owed_slots += (int64_t)(CATCH_UP_FACTOR * bytes / sizeof(kp_slot));
    folding->given_bytes += bytes;
}

void kp_folding_free(kp_folding *folding) {
    if (!folding) return;
    kp_log_free(&folding->log);
    kp_queue_discard(&folding->folded);
    kp_totals_free(&folding->totals);
    free(folding->cursors);
    free(folding->heap);
    free(folding);
}

static bool should_start(const kp_sink *sink, uint64_t needed) {
    if (sink->flags & KP_FILE_TOTALS_ONLY) return true;
    /* The first records make more new entries than later ones, so start with twice the room. */
    uint64_t room = (uint64_t)kp_min(2 * (int64_t)headroom_of(sink), (int64_t)(sink->max_size / 2));
    uint64_t next_size = sink->size + needed + kp_max_chunk_size(sink);
    return sink->max_size >= KP_MIN_FOLDED_SIZE && next_size + room > sink->max_size;
}

/* This and the later functions that return a bool return false with errno set, on failure. */
static bool start(kp_sink *sink) {
    kp_folding *folding = calloc(1, sizeof *folding);
    if (!folding ||
        !kp_totals_init(&folding->totals, sink->start_ns, sink->flags & KP_FILE_PAUSED)) {
        kp_folding_free(folding);
        errno = ENOMEM;
        return false;
    }
    kp_log_init(&folding->log, sink);
    folding->sink = sink;
    folding->headroom = headroom_of(sink);
    /* From now on, a reader of format 1 must refuse the file. */
    __atomic_store_n(&sink->header->version, KP_FOLDED_VERSION, __ATOMIC_RELEASE);
    sink->folding = folding;
    return true;
}

static bool has_memory(const kp_folding *folding) {
    if (folding->totals.table.is_out_of_memory) errno = ENOMEM;
    return !folding->totals.table.is_out_of_memory;
}

static kp_stream_entry *progress_of(kp_folding *folding, uint32_t stream) {
    return kp_entry_get(&folding->totals.table, KP_ENTRY_STREAM, KP_KEY(stream));
}

/* Begins a checkpoint that releases the oldest folded chunks, `bytes` of them if possible. */
static void begin_checkpoint(kp_folding *folding, uint64_t bytes) {
    kp_totals *totals = &folding->totals;
    kp_process_entry *process = totals->process;
    kp_chunk *first_kept = folding->folded.first;
    for (uint64_t released = 0; first_kept && released < bytes; first_kept = first_kept->next) {
        released += first_kept->size;
        progress_of(folding, first_kept->stream)->released_below = (int64_t)first_kept->number + 1;
        process->released_spans += first_kept->ended_spans;
        process->released_until_ns = kp_max(process->released_until_ns, first_kept->last_ns);
    }
    for (cursor *each = folding->cursors; each < folding->cursors + folding->cursor_capacity;
         each++) {
        each->context.open_spans = NULL;
        if (!each->has_moved) continue;
        each->has_moved = false;
        kp_stream_entry *progress = progress_of(folding, each->stream);
        progress->chunk = (int64_t)folding->sink->unfolded[each->stream - 1].first->number;
        progress->slot = each->slot;
    }
    kp_update_open_span_entries(totals);
    kp_entry_touch(&totals->table, process);
    folding->first_unreleased = first_kept;
    kp_log_begin_checkpoint(&folding->log, &totals->table);
}

/* Works on the checkpoint that has been begun, if there is one. */
static bool continue_checkpoint(kp_folding *folding) {
    if (!has_memory(folding)) return false;
    if (!folding->log.is_saving) return true;
    if (!kp_log_continue_checkpoint(&folding->log, &folding->totals.table, folding->headroom / 16,
                                    &folding->work_left))
        return false;
    while (!folding->log.is_saving && folding->folded.first != folding->first_unreleased)
        kp_queue_push(&folding->sink->free_chunks, kp_queue_pop(&folding->folded));
    return true;
}

/* Returns about how many entries the next checkpoint has to save. */
static int64_t changed_entries(const kp_folding *folding) {
    return folding->totals.table.changed_count + folding->totals.used_track_count;
}

/* Returns how many bytes of folded chunks are worth a checkpoint. */
static uint64_t bytes_worth_releasing(const kp_folding *folding) {
    int64_t headroom = (int64_t)folding->headroom;
    int64_t bytes = kp_max(kp_min(headroom / 4, MAX_RELEASED_BYTES),
                           changed_entries(folding) * RELEASED_BYTES_PER_CHANGED_ENTRY);
    return ramped_up(folding,
                     (uint64_t)kp_min(bytes, kp_min(headroom, folding->sink->max_size / 8)));
}

/* Works on a checkpoint, if many entries have changed or if chunks should be released. */
static bool checkpoint_if_due(kp_folding *folding) {
    uint64_t available = kp_available_bytes(folding->sink), headroom = folding->headroom;
    uint64_t worth_bytes = bytes_worth_releasing(folding);
    uint64_t bytes = available < headroom ? headroom - available + worth_bytes : 0;
    if (folding->sink->flags & KP_FILE_TOTALS_ONLY) bytes = UINT64_MAX;
    int64_t room = kp_min((int64_t)available, (int64_t)headroom);
    bool is_due = changed_entries(folding) * HEADROOM_PER_CHANGED_ENTRY > room ||
                  (bytes && folding->folded.bytes >= worth_bytes) ||
                  (available < headroom / 2 && folding->folded.first);
    if (is_due && !folding->log.is_saving) begin_checkpoint(folding, bytes);
    return continue_checkpoint(folding);
}

/* Moves a cursor to the start of the first unfolded chunk of its stream. */
static bool enter_chunk(kp_folding *folding, cursor *self) {
    kp_chunk *chunk = folding->sink->unfolded[self->stream - 1].first;
    if (!kp_chunk_map(folding->sink, chunk)) return false;
    int64_t time_ns = kp_max(self->context.time_ns, chunk->header->first_ns);
    time_ns = kp_max(time_ns, folding->totals.start_ns);
    *self = (cursor){
        .chunk = chunk, .stream = self->stream, .next_ns = time_ns, .has_moved = true,
        .context = {.time_ns = time_ns},
    };
    return true;
}

/* Moves a cursor from the end of its chunk to the stream's next chunk. */
static bool leave_chunk(kp_folding *folding, cursor *self) {
    kp_chunk *chunk = kp_queue_pop(&folding->sink->unfolded[self->stream - 1]);
    chunk->ended_spans = self->context.ended_spans;
    chunk->last_ns = self->has_timed_record ? self->context.time_ns : 0;
    kp_chunk_unmap(folding->sink, chunk);
    kp_queue_push(&folding->folded, chunk);
    return enter_chunk(folding, self);
}

static uint32_t committed_slots(const kp_chunk *chunk) {
    return __atomic_load_n(&chunk->header->commit, __ATOMIC_ACQUIRE) & KP_COUNT_MASK;
}

static bool has_more(const cursor *self) {
    return self->chunk->next || self->slot < committed_slots(self->chunk);
}

/* Folds some of a chunk's records. It stops before one that is later than `until_ns`. */
static bool fold_records(kp_folding *folding, cursor *self, int64_t until_ns) {
    kp_totals *totals = &folding->totals;
    kp_fold_context *context = &self->context;
    const kp_slot *slots = (const kp_slot *)(self->chunk->header + 1), *slot = slots + self->slot;
    const kp_slot *stop =
        slots + kp_min(committed_slots(self->chunk), self->slot + SLOTS_BETWEEN_CHECKS);
    int64_t next_ns = INT64_MIN, old_changed_count = totals->table.changed_count;
    while ((slot = kp_fold_plain_spans(totals, context, slot, stop, until_ns)) < stop) {
        if (kp_kind_is_timed(kp_kind_of(slot))) {
            next_ns = kp_max((int64_t)slot->value, context->time_ns);
            if (next_ns > until_ns) break;
            context->time_ns = next_ns;
            self->has_timed_record = true; /* the fast path never takes a chunk's first */
            kp_fold_timed(totals, context, slot);
        } else if (kp_fold_untimed(totals, context, slot) &&
                   !kp_log_keep(&folding->log, slot, kp_length_of(slot))) {
            return false;
        }
        slot += kp_length_of(slot);
    }
    self->next_ns = kp_max(next_ns, context->time_ns);
    self->has_moved = true;
    int64_t slot_count = slot - slots - self->slot;
    folding->owed_slots -= slot_count;
    /* An entry that has not been used for a while is slow to reach, or has to be made. */
    folding->work_left -=
        slot_count + (totals->table.changed_count - old_changed_count) * KP_WORK_PER_ENTRY;
    self->slot = (uint32_t)(slot - slots);
    return true;
}

/* Whether the next record of `a` comes first. As for a reader, a tie goes to the earlier chunk. */
static bool is_before(const cursor *a, const cursor *b) {
    return a->next_ns != b->next_ns ? a->next_ns < b->next_ns : a->chunk->number < b->chunk->number;
}

/* Returns the index of the earlier child, which may lie past the heap's end. */
static uint32_t earlier_child(cursor **heap, uint32_t size, uint32_t index) {
    uint32_t left = 2 * index + 1;
    return left + (left + 1 < size && is_before(heap[left + 1], heap[left]));
}

static void sift_down(cursor **heap, uint32_t size, uint32_t index) {
    cursor *item = heap[index];
    for (uint32_t child; (child = earlier_child(heap, size, index)) < size; index = child) {
        if (is_before(item, heap[child])) break;
        heap[index] = heap[child];
    }
    heap[index] = item;
}

/* Fills the heap with the streams that have records to fold, and sets `*size` to their number. */
static bool build_heap(kp_folding *folding, uint32_t *size) {
    kp_table *table = &folding->totals.table;
    uint32_t count = folding->sink->stream_count;
    cursor *cursors =
        kp_grow_array(table, folding->cursors, &folding->cursor_capacity, count, sizeof *cursors);
    if (cursors) folding->cursors = cursors;
    cursor **heap =
        kp_grow_array(table, folding->heap, &folding->heap_capacity, count, sizeof *heap);
    if (heap) folding->heap = heap;
    if (!has_memory(folding)) return false;
    *size = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!folding->sink->unfolded[i].first) continue;
        cursors[i].stream = i + 1;
        if (!cursors[i].chunk && !enter_chunk(folding, &cursors[i])) return false;
        if (has_more(&cursors[i])) heap[(*size)++] = &cursors[i];
    }
    for (uint32_t index = *size / 2; index--;) sift_down(heap, *size, index);
    return true;
}

/* Folds the oldest records, up to the time `horizon_ns`, until the work is used up.
 *
 * The horizon must have passed before this is called. A record can then be missed only if its
 * thread has read the clock but not yet written it, and such a record has caused no other. */
static bool fold_oldest(kp_folding *folding, int64_t horizon_ns) {
    if (!continue_checkpoint(folding)) return false;
    if (folding->log.is_saving) return true;
    uint32_t size;
    kp_refresh_pauses(&folding->totals, folding->sink->header, folding->sink->pause_marker);
    if (!build_heap(folding, &size)) return false;
    cursor **heap = folding->heap;
    int64_t left_at_last_check = folding->work_left;
    while (size && folding->work_left > 0 && heap[0]->next_ns <= horizon_ns) {
        cursor *first = heap[0];
        int64_t until_ns = horizon_ns;
        if (size > 1) {
            const cursor *second = heap[earlier_child(heap, size, 0)];
            bool wins_ties = first->chunk->number < second->chunk->number;
            until_ns = kp_min(until_ns, second->next_ns - !wins_ties);
        }
        if (!fold_records(folding, first, until_ns)) return false;
        bool is_at_end = first->slot == committed_slots(first->chunk);
        if (is_at_end && !first->chunk->next) heap[0] = heap[--size];
        else if (is_at_end && !leave_chunk(folding, first)) return false;
        sift_down(heap, size, 0);
        if (left_at_last_check - folding->work_left < SLOTS_BETWEEN_CHECKS) continue;
        left_at_last_check = folding->work_left;
        if (!checkpoint_if_due(folding)) return false;
    }
    if (folding->work_left > 0 || folding->owed_slots < 0) folding->owed_slots = 0; /* caught up */
    return checkpoint_if_due(folding);
}

/* Folds and releases more than is due, for as long as space is short and that helps. */
static bool make_room(kp_folding *folding, uint64_t needed) {
    kp_sink *sink = folding->sink;
    /* A test's clock may have been set back. */
    int64_t horizon_ns = kp_manual_ns >= 0 ? INT64_MAX : kp_now_without_thread();
    while (kp_available_bytes(sink) < needed + folding->headroom / 2 ||
           !kp_has_room_for_chunk(sink, needed)) {
        folding->work_left = MAX_FOLD_INTERVAL / sizeof(kp_slot);
        if (folding->folded.first && !folding->log.is_saving)
            begin_checkpoint(folding, needed + bytes_worth_releasing(folding));
        if (folding->log.is_saving) {
            if (!continue_checkpoint(folding)) return false;
            continue;
        }
        uint64_t available = kp_available_bytes(sink);
        if (!fold_oldest(folding, horizon_ns)) return false;
        bool has_helped = folding->folded.first || kp_available_bytes(sink) > available;
        if (folding->work_left > 0 && !has_helped) break; /* there is nothing more to fold */
    }
    return true;
}

bool kp_fold(kp_sink *sink, int64_t time_ns, uint64_t needed) {
    if (!sink->folding) return !should_start(sink, needed) || start(sink);
    kp_folding *folding = sink->folding;
    /* Readers leave out what other threads write after the recording has stopped. */
    if (sink->header->ending == KP_STOPPED) time_ns = kp_min(time_ns, sink->header->end_ns);
    int64_t usual_slots = (int64_t)(CATCH_UP_FACTOR * kp_fold_interval(folding) / sizeof(kp_slot));
    if (folding->owed_slots >= usual_slots / 2) {
        /* If the usual amount of work is not enough to keep up, the calls get gradually longer. */
        folding->work_left = usual_slots + folding->owed_slots / 16;
        if (!fold_oldest(folding, time_ns)) return false;
    }
    return !needed || make_room(folding, needed);
}
