/* Sinks. A sink is one recording's trace file in this process. This file writes its header, and
 * extends it with chunks for the threads' streams. */
#include "internal.h"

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

typedef struct {
    /* The settings, from which a forked child creates a file of its own. */
    char *prefix; /* the start of the file's path */
    char *meta;   /* the header's JSON */
    size_t meta_size;
    uint64_t max_size;
    uint32_t flags; /* KP_FILE_* */
    int64_t start_ns, start_unix_ns;
    struct stat stderr_identity; /* of descriptor 2 when the sink was opened */

    /* This process's file. */
    char path[4200];
    int fd;
    struct stat identity;   /* its device and inode, to check that `fd` still refers to it */
    kp_file_header *header; /* mapped from the file; NULL until the file exists */
    uint32_t header_size;
    uint64_t size;
    uint32_t chunk_count, stream_count;
    bool failed; /* the file could not grow, so later records are dropped */
    int error;   /* why it could not: an errno, or 0 at the size limit */
    bool needs_notice; /* the user has not yet been told of that */
} kp_sink;

_Atomic uint32_t kp_sink_since[KP_MAX_SINKS];
static kp_sink sinks[KP_MAX_SINKS];

/* Continues a CRC-32, as zlib's crc32 does. */
static uint32_t checksum(uint32_t crc, const void *data, size_t size) {
    crc = ~crc;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320 & -(crc & 1));
    }
    return ~crc;
}

/* Rounds a size up to a multiple of KP_BLOCK. */
static uint64_t round_to_blocks(uint64_t size) {
    return (size + KP_BLOCK - 1) / KP_BLOCK * KP_BLOCK;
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

/* Appends `size` zero bytes. They are really written, so that a full disk fails here, and not later
 * with a SIGBUS on the mapping. */
static bool extend(kp_sink *sink, uint64_t size) {
    static char zeros[KP_MAX_CHUNK];
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && sink->size + size > limit.rlim_cur) {
        errno = EFBIG; /* writing would raise SIGXFSZ */
        return false;
    }
    for (uint64_t done = 0; done < size; done += sizeof zeros) {
        size_t write_size = size - done < sizeof zeros ? size - done : sizeof zeros;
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

/* Reopens the file if the program has closed our descriptor. Returns whether `fd` is usable. */
static bool recover_descriptor(kp_sink *sink) {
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
        .version = KP_VERSION,
        .header_size = (uint32_t)round_to_blocks(sizeof header + sink->meta_size +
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
        checksum(checksum(0, &header.header_size, checked_size), sink->meta, sink->meta_size);
    header.size = header.header_size;
    if (!extend(sink, header.size) ||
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
    if (sink->header) {
        munmap(sink->header, sink->header_size);
        if (owns_descriptor(sink)) close(sink->fd);
    }
    sink->header = NULL;
    sink->size = sink->chunk_count = sink->stream_count = 0;
    sink->failed = sink->needs_notice = false;
}

/* Sets the header's flags and start times. */
static void stamp_start(kp_sink *sink, bool worker) {
    sink->flags = (worker ? KP_FILE_WORKER : 0) | (kprof_state.paused ? KP_FILE_PAUSED : 0);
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
    usage.crc = checksum(0, &usage, offsetof(kp_usage, crc));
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

/* Tells the user, once, that a sink has failed. Writing can block, so it is done without kp_lock. */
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

/* Returns the size of a stream's next chunk, at least `needed`, or 0 if the size limit leaves no
 * room. Chunks grow with their stream, so a quiet thread wastes little space and a busy one rarely
 * needs a new chunk. */
static uint64_t chunk_size(const kp_sink *sink, const kp_stream *stream, uint64_t needed) {
    uint64_t size = round_to_blocks(stream->written / 4);
    uint64_t remaining = sink->max_size > sink->size ? sink->max_size - sink->size : 0;
    /* A chunk that is one aligned huge page costs the kernel a third as much for each byte. */
    if (stream->written >= 3 * KP_MAX_CHUNK) size = KP_MAX_CHUNK - sink->size % KP_MAX_CHUNK;
    if (size > remaining) size = remaining / KP_BLOCK * KP_BLOCK;
    if (size < needed) size = needed;
    return size <= remaining ? size : 0;
}

static bool add_chunk(kp_sink *sink, kp_stream *stream, size_t slots, int64_t time_ns) {
    if (sink->failed) return false;
    if (!sink->header && !create_file(sink)) return fail(sink, errno, time_ns);
    uint64_t needed = round_to_blocks(sizeof(kp_chunk_header) + slots * sizeof(kp_slot));
    uint64_t size = chunk_size(sink, stream, needed);
    if (!size) return fail(sink, 0, time_ns);
    if (!recover_descriptor(sink) || !extend(sink, size)) return fail(sink, errno, time_ns);

    /* A mapping must start at a page boundary, and a page can be larger than a KP_BLOCK. */
    uint64_t page_offset = sink->size % (uint64_t)sysconf(_SC_PAGESIZE);
    char *map = mmap(NULL, page_offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, sink->fd,
                     (off_t)(sink->size - page_offset));
    if (map == MAP_FAILED) return fail(sink, errno, time_ns);

    if (!stream->number) stream->number = ++sink->stream_count;
    kp_chunk_header *chunk = (kp_chunk_header *)(map + page_offset);
    *chunk = (kp_chunk_header){
        .size = (uint32_t)size,
        .number = sink->chunk_count++,
        .stream = stream->number,
        .first_ns = time_ns,
        .clock_ns = kp_now_without_thread(),
        .clock_unix_ns = kp_system_ns(CLOCK_REALTIME),
        .commit = KP_HASH_FACTOR & ~(uint64_t)KP_COUNT_MASK,
    };
    size_t checked_size = offsetof(kp_chunk_header, commit) - offsetof(kp_chunk_header, size);
    chunk->crc = checksum(0, &chunk->size, checked_size);
    /* The magic is written last, so that a reader never finds a half-written chunk header. */
    atomic_thread_fence(memory_order_release);
    memcpy(chunk->magic, "CHNK", sizeof chunk->magic);
    sink->size += size;
    __atomic_store_n(&sink->header->size, sink->size, __ATOMIC_RELEASE);

    stream->map = map;
    stream->map_size = page_offset + size;
    stream->chunk = chunk;
    stream->hash = KP_HASH_FACTOR;
    stream->next = (kp_slot *)(chunk + 1);
    stream->end = (kp_slot *)(map + page_offset + size);
    stream->written += size;
    return true;
}

/* The caller holds kp_lock. A thread with its own descriptors opens the file just for this. */
static bool grow_locked(kp_sink *sink, kp_stream *stream, size_t slots, int64_t time_ns) {
    if (!kp_has_own_descriptors) return add_chunk(sink, stream, slots, time_ns);
    int shared_fd = sink->header ? sink->fd : -1;
    sink->fd = -1;
    bool grown = add_chunk(sink, stream, slots, time_ns);
    if (sink->header && owns_descriptor(sink)) close(sink->fd);
    sink->fd = shared_fd;
    return grown;
}

bool kp_sink_grow(int index, kp_stream *stream, size_t slots, int64_t time_ns) {
    int saved_errno = errno;
    void *old_map = stream->map;
    size_t old_size = stream->map_size;
    pthread_mutex_lock(&kp_lock);
    bool grown = kp_sink_since[index] == stream->since &&
                 grow_locked(&sinks[index], stream, slots, time_ns);
    bool needs_notice = sinks[index].needs_notice;
    pthread_mutex_unlock(&kp_lock);
    if (needs_notice) notify_if_failed(index, stream->since);
    /* After a failure, leave no free slots: a smaller record must not follow a lost one. */
    if (!grown) stream->end = stream->next;
    else if (old_map) munmap(old_map, old_size);
#ifdef MADV_POPULATE_WRITE
    /* One call is cheaper than a fault for each page. Older kernels refuse it, harmlessly. */
    if (grown) madvise(stream->map, stream->map_size, MADV_POPULATE_WRITE);
#endif
    if (grown) kprof_usage_update(false);
    errno = saved_errno;
    return grown;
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
