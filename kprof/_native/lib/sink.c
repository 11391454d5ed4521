/* Sinks. A sink is one recording's trace file in this process. This file writes its header, and
 * gives the threads' streams space in it. */
#include "sink.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "arrays.h"
#include "pause.h"
#include "sampler.h"
#include "selection.h"
#include "usage.h"

_Atomic uint32_t kp_sink_since[KP_MAX_SINKS];
static kp_sink sinks[KP_MAX_SINKS];

uint32_t kp_checksum(uint32_t crc, const void *data, size_t size) {
    crc = ~crc;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320 & -(crc & 1));
    }
    return ~crc;
}

static bool write_at(int fd, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t written =
            pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written == 0) errno = ENOSPC;
        if (written > 0) done += (size_t)written;
        else if (errno != EINTR) return false;
    }
    return true;
}

bool kp_sink_extend(kp_sink *sink, uint64_t size) {
    /* One write of a whole huge page is usually the cheapest. But a hypervisor may have taken back
     * the free huge pages, and then one costs ten times as much as small pages do. */
    enum { SMALL_WRITE = 64 << 10, SLOW_HUGE_PAGE_NS = 1000000 };
    static char zeros[KP_MAX_CHUNK];
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && sink->size + size > limit.rlim_cur) {
        errno = EFBIG; /* writing would raise SIGXFSZ */
        return false;
    }
    if (size == sizeof zeros && !sink->avoids_huge_pages) {
        int64_t start_ns = kp_system_ns(CLOCK_THREAD_CPUTIME_ID);
        if (!write_at(sink->fd, zeros, size, sink->size)) return false;
        sink->avoids_huge_pages =
            kp_system_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns > SLOW_HUGE_PAGE_NS;
        return true;
    }
    for (uint64_t done = 0; done < size; done += SMALL_WRITE) {
        size_t write_size = size - done < SMALL_WRITE ? size - done : SMALL_WRITE;
        if (!write_at(sink->fd, zeros, write_size, sink->size + done)) return false;
    }
    return true;
}

/* Whether `fd` still refers to our file. The program may have closed it, and then opened another
 * file that got the same number. */
static bool owns_descriptor(const kp_sink *sink) {
    struct stat current;
    return fstat(sink->fd, &current) == 0 && current.st_dev == sink->identity.st_dev &&
           current.st_ino == sink->identity.st_ino;
}

/* Opens a file that only its owner can read. The descriptor is never 0, 1 or 2: if the program has
 * closed its stdout, what it prints must not end up in the trace. */
static int open_private(const char *path, int flags) {
    int fd = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
    if (fd < 0 || fd > 2) return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, 3);
    close(fd);
    return moved;
}

bool kp_sink_recover_descriptor(kp_sink *sink) {
    if (owns_descriptor(sink)) return true;
    sink->fd = open_private(sink->path, 0);
    if (sink->fd < 0) return false;
    if (owns_descriptor(sink)) return true;
    close(sink->fd);
    errno = ENOENT; /* another file has taken its place */
    return false;
}

static bool write_header(kp_sink *sink) {
    kp_file_header header = {
        .magic = {'\x89', 'K', 'P', 'R', 'O', 'F', '\r', '\n'},
        .version = sink->flags & KP_FILE_TOTALS_ONLY ? KP_FOLDED_VERSION : KP_VERSION,
        .header_size = (uint32_t)kp_round_to_blocks(sizeof header + sink->meta_size +
                                                    KP_PAUSE_FLAG_SIZE + sizeof(kp_usage)),
        .meta_size = (uint32_t)sink->meta_size,
        .pid = (uint32_t)getpid(),
        .ppid = (uint32_t)getppid(),
        .flags = sink->flags,
        .start_ns = sink->start_ns,
        .start_unix_ns = sink->start_unix_ns,
    };
    size_t checked_size = offsetof(kp_file_header, size) - offsetof(kp_file_header, header_size);
    header.crc =
        kp_checksum(kp_checksum(0, &header.header_size, checked_size), sink->meta, sink->meta_size);
    header.size = header.header_size;
    if (!kp_sink_extend(sink, header.size) ||
        !write_at(sink->fd, sink->meta, sink->meta_size, sizeof header) ||
        !write_at(sink->fd, &header, sizeof header, 0))
        return false;
    void *map = mmap(NULL, header.size, PROT_READ | PROT_WRITE, MAP_SHARED, sink->fd, 0);
    if (map == MAP_FAILED) return false;
    sink->header = map;
    sink->header_size = header.header_size;
    sink->size = header.size;
    return true;
}

/* Creates the file under a temporary name, and renames it once it has a header, so that a reader
 * never finds an empty trace file. */
static bool create_file(kp_sink *sink) {
    char temporary_path[sizeof sink->path + 8];
    unsigned long long nonce = (unsigned long long)kp_system_ns(CLOCK_REALTIME);
    snprintf(sink->path, sizeof sink->path, "%s-%d-%llx.kpt", sink->prefix, (int)getpid(), nonce);
    snprintf(temporary_path, sizeof temporary_path, "%s.new", sink->path);
    sink->fd = open_private(temporary_path, O_CREAT | O_EXCL);
    if (sink->fd < 0) return false;
    if (fstat(sink->fd, &sink->identity) == 0 && write_header(sink) &&
        rename(temporary_path, sink->path) == 0) {
        kp_pause_watch_file((int)(sink - sinks), sink->fd, sink->header);
        return true;
    }
    int cause = errno;
    if (sink->header) munmap(sink->header, sink->header_size);
    sink->header = NULL;
    close(sink->fd);
    unlink(temporary_path);
    errno = cause;
    return false;
}

static void close_file(kp_sink *sink) {
    kp_pause_forget_file((int)(sink - sinks));
    kp_folding_free(sink->folding);
    for (uint32_t i = 0; i < sink->stream_count; i++) kp_queue_discard(&sink->unfolded[i]);
    kp_queue_discard(&sink->free_chunks);
    free(sink->unfolded);
    sink->folding = NULL;
    sink->unfolded = NULL;
    if (sink->header) {
        munmap(sink->header, sink->header_size);
        if (owns_descriptor(sink)) close(sink->fd);
    }
    sink->header = NULL;
    sink->size = sink->chunk_count = sink->stream_count = 0;
    sink->failed = sink->needs_notice = sink->avoids_huge_pages = false;
}

/* Sets the header's flags and start times. */
static void stamp_start(kp_sink *sink, bool worker) {
    sink->flags &= KP_FILE_TOTALS_ONLY;
    sink->flags |= (worker ? KP_FILE_WORKER : 0) | (kprof_state.paused ? KP_FILE_PAUSED : 0);
    sink->start_ns = kp_now_without_thread();
    sink->start_unix_ns = kp_system_ns(CLOCK_REALTIME);
}

/* Makes a sink visible to writers, at a new epoch. The epoch advances last, so that any span that
 * has the new epoch also finds the sink. */
static void publish(int index) {
    atomic_store(&kp_sink_since[index], kprof_state.epoch + 1);
    atomic_fetch_or(&kprof_state.watchers, 1u << index);
    kp_pause_update();
    atomic_fetch_add(&kprof_state.epoch, 1);
}

static void free_settings(kp_sink *sink) {
    kp_pause_close((int)(sink - sinks));
    kp_selection_close((int)(sink - sinks));
    free(sink->prefix);
    free(sink->meta);
    sink->prefix = sink->meta = NULL;
}

static int open_locked(const char *prefix, kp_text meta, uint64_t max_size, bool worker,
                       const kp_sink_filters *filters) {
    int index = 0;
    while (index < KP_MAX_SINKS && kp_sink_since[index]) index++;
    if (index == KP_MAX_SINKS) return -EBUSY;
    kp_sink *sink = &sinks[index];
    sink->prefix = strdup(prefix);
    sink->meta = strndup(meta.bytes, meta.size);
    sink->meta_size = sink->meta ? strlen(sink->meta) : 0;
    sink->max_size = max_size;
    sink->flags = filters->totals_only ? KP_FILE_TOTALS_ONLY : 0;
    if (fstat(STDERR_FILENO, &sink->stderr_identity) != 0) sink->stderr_identity.st_mode = 0;
    stamp_start(sink, worker);
    if (!sink->prefix || !sink->meta || !kp_pause_open(index, filters->pause_marker) ||
        !kp_selection_open(index, filters->only, filters->exclude) ||
        (!worker && !create_file(sink))) {
        int cause = errno;
        free_settings(sink);
        close_file(sink);
        return -cause;
    }
    sink->pause_marker = kp_pause_marker_of(index);
    publish(index);
    return index;
}

int kprof_sink_open(const char *prefix, kp_text meta, uint64_t max_size, bool worker) {
    return kprof_sink_open_filtered(prefix, meta, max_size, worker, &(kp_sink_filters){0});
}

int kprof_sink_open_filtered(const char *prefix, kp_text meta, uint64_t max_size, bool worker,
                             const kp_sink_filters *filters) {
    pthread_mutex_lock(&kp_lock);
    int result = open_locked(prefix, meta, max_size, worker, filters);
    pthread_mutex_unlock(&kp_lock);
    if (result >= 0) kp_usage_start(result);
    return result;
}

bool kp_sink_is_running(int index) {
    pthread_mutex_lock(&kp_lock);
    bool is_running = sinks[index].header && !sinks[index].header->ending;
    pthread_mutex_unlock(&kp_lock);
    return is_running;
}

void kp_sink_write_usage(int index, kp_usage usage) {
    const kp_sink *sink = &sinks[index];
    usage.crc = kp_checksum(0, &usage, offsetof(kp_usage, crc));
    pthread_mutex_lock(&kp_lock);
    if (sink->header)
        memcpy((char *)sink->header + sink->header_size - sizeof usage, &usage, sizeof usage);
    pthread_mutex_unlock(&kp_lock);
}

void kprof_sink_set_ending(int index, uint32_t ending) {
    kprof_usage_update(true);
    pthread_mutex_lock(&kp_lock);
    kp_file_header *header = sinks[index].header;
    if (header) {
        header->end_ns = kp_now_without_thread();
        header->minus_end_ns = -header->end_ns;
        __atomic_store_n(&header->ending, ending, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&kp_lock);
}

/* Other threads may be writing right now, so their chunks stay mapped. Each unmaps its own when it
 * exits, or when it writes to a later sink with this index. */
void kprof_sink_close(int index) {
    kprof_sampler_stop(index);
    kp_usage_stop(index);
    kprof_sink_watch_blocks(index, false);
    pthread_mutex_lock(&kp_lock);
    atomic_fetch_and(&kprof_state.watchers, ~(1u << index));
    atomic_store(&kp_sink_since[index], 0);
    close_file(&sinks[index]);
    free_settings(&sinks[index]);
    kp_threads_release(index);
    pthread_mutex_unlock(&kp_lock);
}

void kp_sinks_after_fork(void) {
    kp_usage_after_fork();
    for (int index = 0; index < KP_MAX_SINKS; index++) {
        if (!kp_sink_since[index]) continue;
        close_file(&sinks[index]);
        stamp_start(&sinks[index], true);
        publish(index);
    }
}

static void set_loss_time(kp_file_header *header, int64_t time_ns) {
    header->loss_ns = time_ns;
    header->minus_loss_ns = -time_ns;
}

/* Leaves an empty file in place of one that could not be created. That needs no disk space and no
 * descriptor, and its name tells readers the pid and the errno. */
static void leave_failure_marker(const kp_sink *sink) {
    char path[sizeof sink->path];
    unsigned long long nonce = (unsigned long long)kp_system_ns(CLOCK_REALTIME);
    snprintf(path, sizeof path, "%s-%d-%llx.errno-%d.kpt", sink->prefix, (int)getpid(), nonce,
             sink->error);
    mknod(path, S_IFREG | 0600, 0);
}

/* Stops the file from growing, and writes in its header when and why. `error` is an errno, or 0 at
 * the size limit. Always returns false. */
static bool fail(kp_sink *sink, int error, int64_t time_ns) {
    sink->failed = true;
    sink->error = error;
    /* Nobody reads a trace that has been deleted, or the file that measures kprof's overhead. */
    sink->needs_notice = error != ENOENT && strcmp(sink->meta, "{}") != 0;
    if (sink->header) {
        set_loss_time(sink->header, time_ns);
        sink->header->loss_causes |= (error ? KP_LOSS_WRITE_FAILED : KP_LOSS_SIZE_LIMIT) |
                                     KP_LOSS_ONLY_SAMPLES | (uint32_t)error << KP_LOSS_ERRNO_SHIFT;
    } else if (sink->needs_notice) {
        leave_failure_marker(sink);
    }
    return false;
}

/* Tells the user, once, that a sink has failed. Writing can block, so kp_lock is not held. */
static void notify_if_failed(int index, uint32_t since) {
    kp_sink *sink = &sinks[index];
    pthread_mutex_lock(&kp_lock);
    bool is_due = kp_sink_since[index] == since && sink->needs_notice;
    int error = sink->error;
    struct stat stderr_identity = sink->stderr_identity;
    if (is_due) sink->needs_notice = false;
    pthread_mutex_unlock(&kp_lock);
    if (!is_due || kp_notify_full(error, &stderr_identity)) return;
    pthread_mutex_lock(&kp_lock);
    if (kp_sink_since[index] == since) sink->needs_notice = true; /* for the next thread */
    pthread_mutex_unlock(&kp_lock);
}

/* Returns the size that a stream's next chunk should have. Chunks grow with their stream, so a
 * quiet thread wastes little space and a busy one rarely needs a new chunk. */
static uint64_t wanted_chunk_size(const kp_sink *sink, const kp_stream *stream) {
    uint64_t size = kp_round_to_blocks(stream->written / 4), max_size = kp_max_chunk_size(sink);
    if (sink->folding) {
        /* With few distinct sizes, a free chunk usually fits. */
        uint64_t share = kp_available_bytes(sink) / 4;
        for (size = max_size; size > KP_BLOCK && (size > stream->written || size > share);)
            size /= 2;
    } else if (stream->written >= 3 * KP_MAX_CHUNK && max_size == KP_MAX_CHUNK) {
        /* A chunk that is one aligned huge page costs the kernel a third as much for each byte. */
        size = KP_MAX_CHUNK - sink->size % KP_MAX_CHUNK;
    }
    return size < max_size ? size : max_size;
}

static bool number_stream(kp_sink *sink, kp_stream *stream) {
    kp_chunk_queue *queues = realloc(sink->unfolded, (sink->stream_count + 1) * sizeof *queues);
    if (!queues) return false;
    queues[sink->stream_count] = (kp_chunk_queue){0};
    sink->unfolded = queues;
    stream->number = ++sink->stream_count;
    return true;
}

/* Notes that a chunk's thread has moved on. Returns whether the fold takes over the mapping. */
static bool retire_writer(const kp_sink *sink, kp_chunk *chunk) {
    bool is_being_folded = sink->folding && chunk == sink->unfolded[chunk->stream - 1].first;
    chunk->has_writer = false;
    if (!is_being_folded && !(sink->flags & KP_FILE_TOTALS_ONLY)) chunk->header = NULL;
    return chunk->header;
}

/* The system calls that a new chunk leaves to be made after kp_lock has been released. */
typedef struct {
    void *old_map; /* to be unmapped, unless it is NULL */
    size_t old_size;
    bool needs_pages;
} deferred_work;

static bool add_chunk(kp_sink *sink, kp_stream *stream, uint64_t needed, int64_t time_ns,
                      deferred_work *work) {
    if (!stream->number && !number_stream(sink, stream)) return false;
    kp_stream old = *stream;
    uint64_t old_file_size = sink->size;
    kp_chunk *chunk =
        kp_chunk_start(sink, stream, needed, wanted_chunk_size(sink, stream), time_ns);
    if (!chunk) return false;
    kp_chunk_queue *chunks = &sink->unfolded[stream->number - 1];
    if (old.map && !retire_writer(sink, chunks->last)) work->old_map = old.map;
    work->old_size = old.map_size;
    work->needs_pages = !(sink->flags & KP_FILE_TOTALS_ONLY) || sink->size > old_file_size;
    chunk->has_writer = true;
    kp_queue_push(chunks, chunk);
    return true;
}

/* Returns how many slots of a stream's chunk are free, including those after `stream->end`. */
static size_t slots_left_in_chunk(const kp_stream *stream) {
    if (!stream->chunk) return 0;
    return (size_t)((kp_slot *)((char *)stream->chunk + stream->chunk->size) - stream->next);
}

static bool give_space(kp_sink *sink, kp_stream *stream, size_t slots, int64_t time_ns,
                       deferred_work *work) {
    if (sink->failed) return false;
    if (!sink->header && !create_file(sink)) return fail(sink, errno, time_ns);
    uint64_t needed = slots_left_in_chunk(stream) < slots ? kp_size_for_slots(slots) : 0;
    if (!kp_fold(sink, time_ns, needed) ||
        (needed && !add_chunk(sink, stream, needed, time_ns, work)))
        return fail(sink, errno, time_ns);
    if (sink->folding) {
        /* The stream gets its chunk a part at a time, so that each fold is short. */
        size_t part = kp_fold_interval(sink->folding) / sizeof(kp_slot);
        size_t left = slots_left_in_chunk(stream);
        part = part < slots ? slots : part < left ? part : left;
        stream->end = stream->next + part;
        kp_fold_expect(sink->folding, part * sizeof(kp_slot));
    }
    return true;
}

/* The caller holds kp_lock. A thread with its own descriptors opens the file just for this. */
static bool grow_locked(kp_sink *sink, kp_stream *stream, size_t slots, int64_t time_ns,
                        deferred_work *work) {
    if (!kp_has_own_descriptors) return give_space(sink, stream, slots, time_ns, work);
    int shared_fd = sink->header ? sink->fd : -1;
    sink->fd = -1;
    bool grown = give_space(sink, stream, slots, time_ns, work);
    if (sink->header && owns_descriptor(sink)) close(sink->fd);
    sink->fd = shared_fd;
    return grown;
}

bool kp_sink_grow(int index, kp_stream *stream, size_t slots, int64_t time_ns) {
    int saved_errno = errno;
    deferred_work work = {0};
    pthread_mutex_lock(&kp_lock);
    bool grown = kp_sink_since[index] == stream->since &&
                 grow_locked(&sinks[index], stream, slots, time_ns, &work);
    bool needs_notice = sinks[index].needs_notice;
    pthread_mutex_unlock(&kp_lock);
    if (needs_notice) notify_if_failed(index, stream->since);
    /* After a failure, leave no free slots: a smaller record must not follow a lost one. */
    if (!grown) stream->end = stream->next;
    if (work.old_map) munmap(work.old_map, work.old_size);
#ifdef MADV_POPULATE_WRITE
    /* One call is cheaper than a fault for each page. Older kernels refuse it, harmlessly. */
    if (work.needs_pages) madvise(stream->map, stream->map_size, MADV_POPULATE_WRITE);
#endif
    if (grown) kprof_usage_update(false);
    errno = saved_errno;
    return grown;
}

void kp_sink_end_stream(int index, kp_stream *stream) {
    kp_sink *sink = &sinks[index];
    pthread_mutex_lock(&kp_lock);
    if (stream->map && kp_sink_since[index] == stream->since &&
        retire_writer(sink, sink->unfolded[stream->number - 1].last))
        stream->map = NULL;
    pthread_mutex_unlock(&kp_lock);
    kp_stream_release(stream);
}

void kp_sink_drop(int index, uint32_t since, unsigned count, uint32_t cause) {
    pthread_mutex_lock(&kp_lock);
    kp_file_header *header = sinks[index].header;
    if (header && kp_sink_since[index] == since) {
        header->dropped += count;
        header->loss_causes |= cause;
    }
    pthread_mutex_unlock(&kp_lock);
}

void kp_sink_drop_record(int index, uint32_t since, bool is_event, int64_t time_ns) {
    pthread_mutex_lock(&kp_lock);
    kp_file_header *header = sinks[index].header;
    if (header && kp_sink_since[index] == since) {
        /* The sampler may have found the file full long before any thread's own chunk was. */
        if (header->loss_causes & KP_LOSS_ONLY_SAMPLES) set_loss_time(header, time_ns);
        header->loss_causes &= ~(uint32_t)KP_LOSS_ONLY_SAMPLES;
        header->dropped += is_event;
    }
    pthread_mutex_unlock(&kp_lock);
}

bool kp_sink_has_file(int index) {
    pthread_mutex_lock(&kp_lock);
    bool has_file = sinks[index].header != NULL;
    pthread_mutex_unlock(&kp_lock);
    return has_file;
}

bool kp_sink_has_records(int index) {
    pthread_mutex_lock(&kp_lock);
    bool has_records = sinks[index].chunk_count > 0;
    pthread_mutex_unlock(&kp_lock);
    return has_records;
}

bool kp_sink_is_workers(int index) { return sinks[index].flags & KP_FILE_WORKER; }
