/* A sink's state, and the chunks of its file. All of this is guarded by kp_lock. */
#ifndef KPROF_SINK_H
#define KPROF_SINK_H

#include "internal.h"

/* What the process knows of one chunk in the file. */
typedef struct kp_chunk {
    struct kp_chunk *next;   /* in the one queue that it is in */
    uint64_t offset, size;   /* in bytes */
    uint64_t number;
    uint32_t stream;
    kp_chunk_header *header; /* NULL unless the chunk is mapped */
    bool has_writer;         /* whether a thread may append to it, which then owns the mapping */
    uint64_t position;       /* in the log: its index among that stream's chunks */
    /* Once it is folded: the spans that end in it, and the time of its last record, or 0. */
    int64_t ended_spans, last_ns;
} kp_chunk;

typedef struct {
    kp_chunk *first, *last;
    uint64_t bytes;
} kp_chunk_queue;

typedef struct kp_folding kp_folding;

typedef struct {
    /* The settings, from which a forked child creates a file of its own. */
    char *prefix; /* the start of the file's path */
    char *meta;   /* the header's JSON */
    size_t meta_size;
    uint64_t max_size;
    const char *pause_marker; /* or NULL; pause.c owns it */
    uint32_t flags; /* KP_FILE_* */
    int64_t start_ns, start_unix_ns;
    struct stat stderr_identity; /* of descriptor 2 when the sink was opened */

    /* This process's file. */
    char path[4200];
    int fd;
    struct stat identity;   /* its device and inode, to check that `fd` still refers to it */
    kp_file_header *header; /* mapped from the file; NULL until the file exists */
    uint32_t header_size;
    uint64_t size, chunk_count;
    uint32_t stream_count;
    kp_chunk_queue *unfolded;   /* by the stream's number - 1: its chunks that are not folded yet */
    kp_chunk_queue free_chunks; /* those that may be reused */
    kp_folding *folding;        /* NULL until the file starts folding */
    bool avoids_huge_pages;     /* because one was slow to allocate */
    bool failed; /* the file could not grow, so later records are dropped */
    int error;   /* why it could not: an errno, or 0 at the size limit */
    bool needs_notice; /* the user has not yet been told of that */
} kp_sink;

/* Rounds a size up to a multiple of KP_BLOCK. */
static inline uint64_t kp_round_to_blocks(uint64_t size) {
    return (size + KP_BLOCK - 1) / KP_BLOCK * KP_BLOCK;
}

/* Returns the size of the smallest chunk that holds this many slots. */
static inline uint64_t kp_size_for_slots(size_t slots) {
    return kp_round_to_blocks(sizeof(kp_chunk_header) + slots * sizeof(kp_slot));
}

/* sink.c */

/* Continues a CRC-32, as zlib's crc32 does. */
uint32_t kp_checksum(uint32_t crc, const void *data, size_t size);
/* Reopens the file if the program has closed our descriptor. Returns whether `fd` is usable. */
bool kp_sink_recover_descriptor(kp_sink *sink);
/* Appends `size` zero bytes, without changing `sink->size`. They are really written, so that a full
 * disk fails here, and not later with a SIGBUS on the mapping. */
bool kp_sink_extend(kp_sink *sink, uint64_t size);

/* chunks.c. On failure, these set errno, which is 0 at the size limit. */

void kp_queue_push(kp_chunk_queue *queue, kp_chunk *chunk);
kp_chunk *kp_queue_pop(kp_chunk_queue *queue);
/* Frees the memory of a queue's chunks, and unmaps those that have no writer. */
void kp_queue_discard(kp_chunk_queue *queue);
/* Returns the bytes that new chunks can have: the free chunks', and those below the limit. */
uint64_t kp_available_bytes(const kp_sink *sink);
/* Whether a new chunk can have at least `needed` bytes. */
bool kp_has_room_for_chunk(const kp_sink *sink, uint64_t needed);
/* Returns the largest size to ask for. It is small enough that the chunks which the threads hold,
 * and which cannot be reused, leave room for others. */
uint64_t kp_max_chunk_size(const kp_sink *sink);
/* Gives `stream`, which has its number, an empty chunk of about `wanted` bytes and at least
 * `needed`. The caller puts it in a queue, and deals with the stream's previous chunk. */
kp_chunk *kp_chunk_start(kp_sink *sink, kp_stream *stream, uint64_t needed, uint64_t wanted,
                         int64_t first_ns);
/* Maps a chunk, unless it is mapped already. */
bool kp_chunk_map(kp_sink *sink, kp_chunk *chunk);
/* Unmaps a chunk, unless it has a writer, or the file is a small ring that stays mapped. */
void kp_chunk_unmap(const kp_sink *sink, kp_chunk *chunk);

/* fold/folding.c */

/* Returns how many bytes a stream may write before it next calls `kp_sink_grow`, for a fold. */
uint64_t kp_fold_interval(const kp_folding *folding);
/* Starts folding if it is time to, and folds some of the records up to `time_ns`. Then makes room
 * for a chunk of `needed` bytes, if it can. Returns false, with errno set as above, if the totals
 * cannot be saved. The file is then still valid. */
bool kp_fold(kp_sink *sink, int64_t time_ns, uint64_t needed);
/* Tells the fold that a stream has been given `bytes` more to write. */
void kp_fold_expect(kp_folding *folding, uint64_t bytes);
void kp_folding_free(kp_folding *folding);

#endif
