/* Giving out the chunks of a trace file: new ones at its end, and in a folded file, reused ones. */
#include "sink.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MIN_CHUNKS_IN_LIMIT = 32,
    MIN_CHUNKS_PER_STREAM = 8,
    MAX_TOTALS_ONLY_CHUNK = 64 << 10, /* so that the ring stays in the processor's cache */
    /* A folded file keeps this much of its limit for a record that fits in no free chunk. */
    MAX_RESERVE = 128 << 10,
};

void kp_queue_push(kp_chunk_queue *queue, kp_chunk *chunk) {
    chunk->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = chunk;
    queue->last = chunk;
    queue->bytes += chunk->size;
}

static kp_chunk *remove_from_queue(kp_chunk_queue *queue, kp_chunk *chunk) {
    kp_chunk *previous = NULL;
    for (kp_chunk *other = queue->first; other != chunk; other = other->next) previous = other;
    *(previous ? &previous->next : &queue->first) = chunk->next;
    if (queue->last == chunk) queue->last = previous;
    queue->bytes -= chunk->size;
    return chunk;
}

kp_chunk *kp_queue_pop(kp_chunk_queue *queue) { return remove_from_queue(queue, queue->first); }

/* A mapping must start at a page boundary, and a page can be larger than a KP_BLOCK. */
static uint64_t offset_in_page(const kp_chunk *chunk) {
    return chunk->offset % (uint64_t)sysconf(_SC_PAGESIZE);
}

bool kp_chunk_map(kp_sink *sink, kp_chunk *chunk) {
    if (chunk->header) return true;
    if (!kp_sink_recover_descriptor(sink)) return false;
    uint64_t before = offset_in_page(chunk);
    char *map = mmap(NULL, before + chunk->size, PROT_READ | PROT_WRITE, MAP_SHARED, sink->fd,
                     (off_t)(chunk->offset - before));
    if (map == MAP_FAILED) return false;
    chunk->header = (kp_chunk_header *)(map + before);
    return true;
}

static void unmap(kp_chunk *chunk) {
    if (!chunk->header || chunk->has_writer) return;
    uint64_t before = offset_in_page(chunk);
    munmap((char *)chunk->header - before, before + chunk->size);
    chunk->header = NULL;
}

void kp_chunk_unmap(const kp_sink *sink, kp_chunk *chunk) {
    if (!(sink->flags & KP_FILE_TOTALS_ONLY)) unmap(chunk);
}

void kp_queue_discard(kp_chunk_queue *queue) {
    while (queue->first) {
        kp_chunk *chunk = kp_queue_pop(queue);
        unmap(chunk);
        free(chunk);
    }
}

/* Returns by how many bytes the file may still grow. */
static uint64_t bytes_below_limit(const kp_sink *sink) {
    return sink->max_size > sink->size ? (sink->max_size - sink->size) / KP_BLOCK * KP_BLOCK : 0;
}

uint64_t kp_available_bytes(const kp_sink *sink) {
    return sink->free_chunks.bytes + bytes_below_limit(sink);
}

/* Returns the smallest free chunk that has `wanted` bytes, or else the largest, or else NULL. Of
 * equal ones it is the one that has been free for longest, since a reader may still need others. */
static kp_chunk *best_free_chunk(const kp_sink *sink, uint64_t wanted) {
    kp_chunk *best = sink->free_chunks.first;
    for (kp_chunk *chunk = best; chunk && best->size != wanted; chunk = chunk->next) {
        bool is_better = best->size < wanted ? chunk->size > best->size
                                             : chunk->size >= wanted && chunk->size < best->size;
        if (is_better) best = chunk;
    }
    return best;
}

bool kp_has_room_for_chunk(const kp_sink *sink, uint64_t needed) {
    if (bytes_below_limit(sink) >= needed) return true;
    const kp_chunk *best = best_free_chunk(sink, needed);
    return best && best->size >= needed;
}

uint64_t kp_max_chunk_size(const kp_sink *sink) {
    uint64_t count = (uint64_t)sink->stream_count * MIN_CHUNKS_PER_STREAM;
    if (count < MIN_CHUNKS_IN_LIMIT) count = MIN_CHUNKS_IN_LIMIT;
    uint64_t room = sink->max_size, size = KP_MAX_CHUNK;
    if (sink->flags & KP_FILE_TOTALS_ONLY && room > MIN_CHUNKS_IN_LIMIT * MAX_TOTALS_ONLY_CHUNK)
        room = MIN_CHUNKS_IN_LIMIT * MAX_TOTALS_ONLY_CHUNK;
    while (size > KP_BLOCK && size * count > room) size /= 2;
    return size;
}

/* Stores a chunk's magic, after every store before it and before every store after it. */
static void set_magic(kp_chunk_header *header, const char *magic) {
    atomic_thread_fence(memory_order_release);
    memcpy(header->magic, magic, sizeof header->magic);
    atomic_thread_fence(memory_order_release);
}

/* Cuts a free chunk down to `size` bytes, and makes another free chunk of the rest. Chunks are
 * never joined again, so a reader's offset of a chunk's header always stays that of a header. */
static bool split(kp_sink *sink, kp_chunk *chunk, uint64_t size) {
    kp_chunk *rest = kp_chunk_map(sink, chunk) ? malloc(sizeof *rest) : NULL;
    if (!rest) return false;
    *rest = (kp_chunk){.offset = chunk->offset + size, .size = chunk->size - size};
    kp_chunk_header *header = (kp_chunk_header *)((char *)chunk->header + size);
    set_magic(chunk->header, "FREE");
    header->size = (uint32_t)rest->size;
    set_magic(header, "FREE");
    chunk->header->size = (uint32_t)size;
    unmap(chunk);
    chunk->size = size;
    sink->free_chunks.bytes -= rest->size;
    kp_queue_push(&sink->free_chunks, rest);
    return true;
}

/* These two return a mapped chunk that is in no queue, or NULL. */

static kp_chunk *reuse(kp_sink *sink, kp_chunk *chunk, uint64_t wanted) {
    if (chunk->size >= 2 * wanted && !split(sink, chunk, wanted)) return NULL;
    if (!kp_chunk_map(sink, chunk)) return NULL;
    set_magic(chunk->header, "FREE");
    return remove_from_queue(&sink->free_chunks, chunk);
}

static kp_chunk *append(kp_sink *sink, uint64_t size) {
    kp_chunk *chunk = malloc(sizeof *chunk);
    if (!chunk) return NULL;
    *chunk = (kp_chunk){.offset = sink->size, .size = size};
    if (kp_sink_recover_descriptor(sink) && kp_sink_extend(sink, size) &&
        kp_chunk_map(sink, chunk)) {
        sink->size += size;
        return chunk;
    }
    int cause = errno;
    free(chunk);
    errno = cause;
    return NULL;
}

static kp_chunk *allocate(kp_sink *sink, uint64_t needed, uint64_t wanted) {
    kp_chunk *best = best_free_chunk(sink, wanted);
    uint64_t room = bytes_below_limit(sink);
    uint64_t reserve = sink->max_size / 8 < MAX_RESERVE ? sink->max_size / 8 : MAX_RESERVE;
    if (best && best->size >= (room >= wanted + reserve ? wanted : needed))
        return reuse(sink, best, wanted);
    if (room >= needed) return append(sink, wanted < room ? wanted : room);
    errno = 0;
    return NULL;
}

kp_chunk *kp_chunk_start(kp_sink *sink, kp_stream *stream, uint64_t needed, uint64_t wanted,
                         int64_t first_ns) {
    kp_chunk *chunk = allocate(sink, needed, wanted > needed ? wanted : needed);
    if (!chunk) return NULL;
    chunk->number = sink->chunk_count++;
    chunk->stream = stream->number;
    kp_chunk_header fields = {
        .size = (uint32_t)chunk->size,
        .number = (uint32_t)chunk->number,
        .stream = stream->number,
        .number_high = (uint32_t)(chunk->number >> 32),
        .first_ns = first_ns,
        .clock_ns = kp_now_without_thread(),
        .clock_unix_ns = kp_system_ns(CLOCK_REALTIME),
        .commit = KP_HASH_FACTOR & ~(uint64_t)KP_COUNT_MASK,
    };
    size_t checked_size = offsetof(kp_chunk_header, commit) - offsetof(kp_chunk_header, size);
    fields.crc = kp_checksum(0, &fields.size, checked_size);
    /* The magic is written last, so that a reader never finds a half-written chunk header. */
    size_t start = sizeof fields.magic;
    memcpy((char *)chunk->header + start, (char *)&fields + start, sizeof fields - start);
    set_magic(chunk->header, "CHNK");
    __atomic_store_n(&sink->header->size, sink->size, __ATOMIC_RELEASE);

    stream->map = (char *)chunk->header - offset_in_page(chunk);
    stream->map_size = offset_in_page(chunk) + chunk->size;
    stream->chunk = chunk->header;
    stream->hash = KP_HASH_FACTOR;
    stream->next = (kp_slot *)(chunk->header + 1);
    stream->end = (kp_slot *)((char *)chunk->header + chunk->size);
    stream->written += chunk->size;
    return chunk;
}
