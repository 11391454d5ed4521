/* Encoding records as slots, and writing them to the calling thread's own stream of chunks.
 *
 * `index` is always that of a sink. The static functions that write return false if the sink's
 * file has no space left. */
#include "hot.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Makes sure that the stream has space for `slots` more slots, starting a new chunk if necessary. */
static inline bool reserve(int index, kp_stream *stream, size_t slots, int64_t time_ns) {
    if (KP_UNLIKELY((uintptr_t)stream->end - (uintptr_t)stream->next < slots * sizeof(kp_slot))) {
        stream->context = stream->next_id = 0; /* a chunk must be readable without earlier ones */
        return kp_sink_grow(index, stream, slots, time_ns);
    }
    return true;
}

void kp_stream_release(kp_stream *stream) {
    if (stream->map) munmap(stream->map, stream->map_size);
    free(stream->defined);
    *stream = (kp_stream){0};
}

/* Writes a LABEL or META record: its first slot, then the sizes and the bytes of two strings. */
static bool put_texts(int index, kp_stream *stream, uint64_t head, uint64_t value, kp_text first,
                      kp_text second, int64_t time_ns) {
    uint32_t sizes[2] = {(uint32_t)first.size, (uint32_t)second.size};
    kp_text parts[3] = {{(const char *)sizes, sizeof sizes}, first, second};
    size_t total = sizeof sizes + first.size + second.size;
    /* The sampler defines many labels that have no text. A reader takes missing texts as empty. */
    bool is_samplers = (uint8_t)head == KP_LABEL && (uint8_t)(head >> KP_FLAGS_SHIFT) >= KP_STACK;
    if (is_samplers && !first.size && !second.size) total = 0;
    size_t length = 1 + (total + KP_TEXT_PER_SLOT - 1) / KP_TEXT_PER_SLOT;
    if (!reserve(index, stream, length, time_ns)) return false;

    kp_append_slot(stream, head | (uint64_t)length << KP_LENGTH_SHIFT, value);
    size_t part = 0, offset = 0;
    for (size_t i = 1; i < length; i++) {
        kp_slot slot = {KP_TEXT, 0};
        char *bytes = (char *)&slot + sizeof slot - KP_TEXT_PER_SLOT;
        for (size_t n = 0; n < KP_TEXT_PER_SLOT && total; n++, total--) {
            while (offset == parts[part].size) {
                part++;
                offset = 0;
            }
            bytes[n] = parts[part].bytes[offset++];
        }
        kp_append_slot(stream, slot.head, slot.value);
    }
    kp_commit(stream);
    return true;
}

static bool define_label(int index, kp_stream *stream, uint32_t id, int64_t time_ns);

/* Defines a label, unless the stream has already done so or the id is 0, which means none. */
static inline bool need_label(int index, kp_stream *stream, uint32_t id, int64_t time_ns) {
    return kp_is_defined(stream, id) || !id || define_label(index, stream, id, time_ns);
}

/* Sets a label's bit in `stream->defined`. Without memory, it is defined again at its next use. */
static void mark_defined(kp_stream *stream, uint32_t id) {
    if (id / 8 >= stream->defined_size) {
        uint32_t size = id / 4 + 64;
        uint8_t *larger = realloc(stream->defined, size);
        if (!larger) return;
        memset(larger + stream->defined_size, 0, size - stream->defined_size);
        stream->defined = larger;
        stream->defined_size = size;
    }
    stream->defined[id / 8] |= (uint8_t)(1 << id % 8);
}

/* Returns the first of the undefined stacks with consecutive ids that lead to stack `id`. A new
 * stack usually has several new callers, which got their ids just before it. */
static uint32_t first_of_new_stacks(const kp_stream *stream, uint32_t id) {
    for (;; id--) {
        const kp_label *stack = kprof_label_get(id);
        /* Once the table of labels is full, a new stack has no frame. A 0 would end the list. */
        if (!stack->line || !stack->dev_id) return id;
        if (stack->dev_id != id - 1 || kp_is_defined(stream, id - 1)) return id;
    }
}

/* Writes a STACKS record, which defines the stacks from `first` to `last`. */
static bool define_stacks(int index, kp_stream *stream, uint32_t first, uint32_t last,
                          int64_t time_ns) {
    enum { IDS_PER_SLOT = KP_TEXT_PER_SLOT / KP_FRAME_ID_BYTES };
    _Static_assert(2 * KP_MAX_LABELS < 1 << 8 * KP_FRAME_ID_BYTES, "an id must fit");
    const kp_label *label = kprof_label_get(first);
    if (!need_label(index, stream, label->dev_id, time_ns)) return false;
    for (uint32_t id = first; id <= last; id++)
        if (!need_label(index, stream, kprof_label_get(id)->line, time_ns)) return false;
    size_t length = 1 + (last - first + IDS_PER_SLOT - 1) / IDS_PER_SLOT;
    if (!reserve(index, stream, length, time_ns)) return false;

    kp_append_slot(stream, kp_slot_head(KP_STACKS, 0, length, first),
                   label->dev_id | (uint64_t)label->line << 32);
    for (uint32_t id = first + 1; id <= last;) {
        kp_slot slot = {KP_TEXT, 0};
        char *bytes = (char *)&slot + sizeof slot - KP_TEXT_PER_SLOT;
        for (size_t n = 0; n < IDS_PER_SLOT && id <= last; n++, id++)
            memcpy(bytes + n * KP_FRAME_ID_BYTES, &kprof_label_get(id)->line, KP_FRAME_ID_BYTES);
        kp_append_slot(stream, slot.head, slot.value);
    }
    kp_commit(stream);
    for (uint32_t id = first; id <= last; id++) mark_defined(stream, id);
    return true;
}

/* Writes a LABEL or STACKS record, after those of the labels that it refers to. */
static bool define_label(int index, kp_stream *stream, uint32_t id, int64_t time_ns) {
    const kp_label *label = kprof_label_get(id);
    uint32_t first = label->category == KP_STACK ? first_of_new_stacks(stream, id) : id;
    if (first < id) return define_stacks(index, stream, first, id, time_ns);
    /* Some labels keep the ids of other labels in place of a device and a line. */
    bool is_chain = label->category == KP_PATH || label->category == KP_STACK;
    bool is_frame = label->category == KP_PYTHON_FRAME || label->category == KP_NATIVE_FRAME;
    if ((is_chain || is_frame) && !need_label(index, stream, label->dev_id, time_ns)) return false;
    if (is_chain && !need_label(index, stream, label->line, time_ns)) return false;
    if (label->category == KP_FUNCTION &&
        !need_label(index, stream, label->dev_id >> KP_FUNCTION_FILE_SHIFT, time_ns))
        return false;
    if (!put_texts(index, stream, kp_slot_head(KP_LABEL, label->category, 0, id),
                   label->dev_id | (uint64_t)label->line << 32, label->name, label->file, time_ns))
        return false;
    mark_defined(stream, id);
    return true;
}

/* Writes a record, after any LABEL, CONTEXT and NEXT_ID records that a reader needs first.
 * `parent` is the path of the spans that launched the parallel loop that is running, or 0. */
static inline bool append(int index, kp_stream *stream, uint64_t context, uint32_t parent,
                          const kp_record *record) {
    uint32_t label = record->label;
    if (!need_label(index, stream, label, record->time_ns) ||
        (parent && !need_label(index, stream, parent, record->time_ns)))
        return false;
    for (unsigned i = 0; i < record->field_count; i++) {
        kp_field field = record->fields[i];
        if (kp_field_holds_label(field.tag) &&
            !need_label(index, stream, (uint32_t)field.value, record->time_ns))
            return false;
    }
    size_t length = 1 + record->field_count;
    if (!reserve(index, stream, length + 2, record->time_ns)) return false;

    if (KP_UNLIKELY(stream->context != context || stream->parent != parent)) {
        stream->context = context;
        stream->parent = parent;
        kp_append_slot(stream, kp_slot_head(KP_CONTEXT, 0, 1, parent), context);
    }
    if (record->kind == KP_BEGIN && record->flags & KP_BEGIN_NUMBERED) {
        if (KP_UNLIKELY(stream->next_id != record->event_id))
            kp_append_slot(stream, kp_slot_head(KP_NEXT_ID, 0, 1, 0), record->event_id);
        stream->next_id = record->event_id + 1;
    }
    kp_append_slot(stream, kp_slot_head(record->kind, record->flags, length, label),
                   (uint64_t)record->time_ns);
    for (unsigned i = 0; i < record->field_count; i++)
        kp_append_slot(stream, kp_slot_head(KP_FIELD, 0, 0, record->fields[i].tag),
                       record->fields[i].value);
    kp_commit(stream);
    return true;
}

/* Returns the thread's stream for a sink. Returns NULL if the sink is closed, or unless it was
 * opened in an epoch that is later than `after` and no later than `upto`. */
static inline kp_stream *stream_for(kp_thread *thread, int index, uint32_t after, uint32_t upto) {
    uint32_t since = atomic_load_explicit(&kp_sink_since[index], memory_order_acquire);
    if (since <= after || since > upto) return NULL;
    kp_stream *stream = &thread->streams[index];
    if (KP_UNLIKELY(stream->since != since)) {
        /* It is left over from an earlier sink, or from before a fork. */
        kp_stream_release(stream);
        stream->since = since;
    }
    return stream;
}

/* The C version of `layout.is_event`. */
static bool is_event(const kp_record *record) {
    if (record->kind == KP_END) return !(record->flags & KP_END_ABANDONED);
    return kp_kind_is_event(record->kind);
}

void kp_write(kp_thread *thread, const kp_track *track, const kp_record *record) {
    uint64_t context = kp_context(thread, track);
    thread->record_count++;
    uint32_t open = kp_watchers() & KP_WATCH_SINKS & ~(uint32_t)record->excluded_sinks;
    for (; open; open &= open - 1) {
        int index = __builtin_ctz(open);
        kp_stream *stream = stream_for(thread, index, record->after, record->upto);
        if (!stream || !kp_sink_takes(thread, index, record)) continue;
        uint32_t parent = track == &thread->loop_track ? thread->parents[index] : 0;
        if (KP_UNLIKELY(!append(index, stream, context, parent, record)) &&
            record->kind != KP_STACK_SAMPLE)
            kp_sink_drop_record(index, stream->since, is_event(record), record->time_ns);
    }
}

void kp_write_metadata(kp_thread *thread, kp_text key, kp_text value, bool create_file) {
    key = kp_text_clip(key, KP_MAX_FILE_BYTES);
    value = kp_text_clip(value, KP_MAX_NAME_BYTES);
    for (int index = 0; index < KP_MAX_SINKS; index++) {
        kp_stream *stream = stream_for(thread, index, 0, UINT32_MAX);
        /* Most metadata creates no file, so that a worker with no events leaves none. */
        if (stream && (create_file || kp_sink_has_file(index)))
            put_texts(index, stream, kp_slot_head(KP_META, 0, 0, 0), 0, key, value,
                      kprof_now(thread));
    }
}

void kp_attach(kp_thread *thread, uint32_t sinks, uint8_t type, uint32_t label, kp_text name,
               kp_text bytes, int64_t time_ns) {
    enum { PART_SIZE = 3000 }; /* a part fits in the smallest chunk, so any can be reused for it */
    uint64_t head = kp_slot_head(KP_ATTACHMENT, type, 0, label);
    name = kp_text_clip(name, KP_MAX_FILE_BYTES);
    for (int index = 0; index < KP_MAX_SINKS; index++) {
        kp_stream *stream = sinks >> index & 1 ? stream_for(thread, index, 0, UINT32_MAX) : NULL;
        for (size_t offset = 0; stream && offset < bytes.size; offset += PART_SIZE) {
            size_t left = bytes.size - offset;
            kp_text part = {bytes.bytes + offset, left < PART_SIZE ? left : PART_SIZE};
            put_texts(index, stream, head, offset, name, part, time_ns);
        }
    }
}

void kprof_meta(kp_thread *thread, kp_text key, kp_text value) {
    kp_write_metadata(thread, key, value, false);
}
