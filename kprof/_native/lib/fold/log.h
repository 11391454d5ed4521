/* Saving the totals in the file: the log of entries and checkpoints, and the kept stream. */
#ifndef KPROF_FOLD_LOG_H
#define KPROF_FOLD_LOG_H

#include "../sink.h"
#include "table.h"

/* The log or the kept stream. */
typedef struct {
    kp_stream stream;
    kp_chunk_queue chunks; /* those that are needed */
    uint64_t chunk_count, slot_count;
} kp_special_stream;

typedef struct {
    kp_sink *sink;
    kp_special_stream entries, kept;
    /* Chunks of the log that are no longer needed. They are not reused at once, so that a reader of
     * the running process has time to copy them. */
    kp_chunk_queue retired;
    kp_entry_header saved; /* closes the ring of saved entries: the oldest comes after it */
    uint64_t saved_bytes;  /* the size of their latest records */
    /* Whether a checkpoint is begun but not committed. The table must not change meanwhile. */
    bool is_saving;
    uint32_t rewrites_left; /* how many more unchanged entries that checkpoint may save */
} kp_log;

/* The fold measures its work in records' slots. Saving an entry takes as long as folding these. */
enum { KP_WORK_PER_ENTRY = 8 };

void kp_log_init(kp_log *log, kp_sink *sink);
void kp_log_free(kp_log *log);
void kp_log_begin_checkpoint(kp_log *log, const kp_table *table);

/* On failure, these two set errno, which is 0 at the size limit. */

/* Copies a record of `length` slots to the kept stream. */
bool kp_log_keep(kp_log *log, const kp_slot *record, size_t length);
/* Saves more of the entries that have changed, and lowers `*work_left`. It stops when that is
 * used up, or else commits the checkpoint. It rewrites entries only while more than `reserve` bytes
 * are available. */
bool kp_log_continue_checkpoint(kp_log *log, kp_table *table, uint64_t reserve, int64_t *work_left);

#endif
