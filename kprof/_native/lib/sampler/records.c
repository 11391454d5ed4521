/* Turning samples into records, on the collector's thread.
 *
 * A stack is a label that names its caller's stack and its innermost frame, so a trace holds each
 * distinct stack once. Python and native stacks are separate chains, which keeps their number down.
 * The first sample of a source file or a compiled object also saves its bytes in the trace. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "selection.h"

enum {
    /* Stacks share the table of labels with the program's names, and must leave room for those. */
    MAX_STACK_LABELS = KP_MAX_LABELS / 2,
    MAX_SOURCE_BYTES = 2 << 20,
    SAVED_SOURCE_SLOTS = 1 << 12,
    MIN_WEIGHT_NS = 30000000, /* see is_worth_writing */
    MAX_HELD_SAMPLES = 4096,
    CACHED_FRAMES = 512,
};

/* A sample whose stacks and spans have been turned into labels. */
typedef struct {
    int64_t time_ns, weight_ns;
    uint32_t epoch, python_stack, native_stack, paths[KP_MAX_SINKS];
    pid_t thread_id;
    uint8_t flags;
} labelled_sample;

/* The samples that are held back, and the weight of all samples so far. */
static struct {
    unsigned count;
    int64_t total_ns, work_ns; /* work is CPU time outside imports and compilation */
    labelled_sample samples[MAX_HELD_SAMPLES];
} held;

/* The labels of the Python frames that this round has looked up. Its samples share most of their
 * frames, and a look-up costs a system call. By the next round the code may have been freed. */
static struct {
    kp_python_frame frame;
    uint32_t round, label;
} cached_frames[CACHED_FRAMES];
static uint32_t round_number;

_Atomic uint32_t kp_saving_epoch;
static kp_thread writer;      /* the collector's streams. It takes no number from other threads. */
static uint64_t saved_sources[SAVED_SOURCE_SLOTS]; /* hashes of paths */
static int64_t latest_ns;
static uint32_t newest_label, stack_label_count;

void kp_records_begin_sink(bool is_only) {
    kp_saving_epoch++;
    memset(saved_sources, 0, sizeof saved_sources);
    if (!is_only) return;
    latest_ns = held.total_ns = held.work_ns = 0;
    held.count = 0;
}

void kp_records_end_sink(int sink) { kp_sink_end_stream(sink, &writer.streams[sink]); }

void kp_write_sampler_meta(const char *key, const char *value) {
    kp_write_metadata(&writer, kp_text_of(key), kp_text_of(value), false);
}

void kprof_sampler_save_source(kp_thread *thread, kp_text path, kp_text text) {
    int64_t time_ns = thread == &writer ? latest_ns : kprof_now(thread);
    if (text.size <= MAX_SOURCE_BYTES)
        kp_attach(thread, kp_sample_sinks, KP_ATTACHMENT_SOURCE, 0, path, text, time_ns);
}

/* Returns whether this is the first time that the path is seen since the latest sink began. */
static bool is_new_source(kp_text path) {
    uint64_t hash = kp_hash_text(path.bytes, path.size);
    for (size_t probe = 0; probe < SAVED_SOURCE_SLOTS; probe++) {
        uint64_t *slot = &saved_sources[((hash >> 32) + probe) % SAVED_SOURCE_SLOTS];
        if (*slot == hash) return false;
        if (*slot) continue;
        *slot = hash;
        return true;
    }
    return false;
}

static void save_source_file(kp_text path) {
    char name[KP_MAX_FILE_BYTES + 1];
    struct stat status;
    if (!is_new_source(path)) return;
    memcpy(name, path.bytes, path.size);
    name[path.size] = '\0';
    /* Opening a pipe, such as /dev/stdin, would take input from the program. */
    if (stat(name, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > MAX_SOURCE_BYTES)
        return;
    int file = open(name, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    char *text = malloc((size_t)status.st_size + 1);
    ssize_t size = text ? read(file, text, (size_t)status.st_size) : -1;
    if (size > 0) kprof_sampler_save_source(&writer, path, (kp_text){text, (size_t)size});
    free(text);
    close(file);
}

/* Returns the label that consists of two numbers, or 0 if it is new and there is no more room. */
static uint32_t pair_label(uint8_t category, uint32_t first, uint32_t second) {
    if (stack_label_count >= MAX_STACK_LABELS) return kp_label_find(category, first, second);
    uint32_t label = kprof_label(category, first, KP_NO_TEXT, KP_NO_TEXT, second);
    if (label > newest_label) {
        newest_label = label;
        stack_label_count++;
    }
    return label;
}

uint32_t kp_python_frame_label(kp_memory *memory, kp_python_frame frame) {
    size_t index = (frame.instruction * KP_HASH_FACTOR >> 32) % CACHED_FRAMES;
    if (cached_frames[index].round != round_number ||
        memcmp(&cached_frames[index].frame, &frame, sizeof frame) != 0) {
        uint32_t line, function = kp_python->describe(memory, frame, &line);
        cached_frames[index].frame = frame;
        cached_frames[index].round = round_number;
        cached_frames[index].label = function ? pair_label(KP_PYTHON_FRAME, function, line) : 0;
    }
    return cached_frames[index].label;
}

static uint32_t native_frame_label(kp_native_frame frame) {
    if (!frame.module) return pair_label(KP_NATIVE_FRAME, 0, 0);
    kp_module *module = kp_module_at(frame.module);
    if (!module->label && module->path)
        module->label =
            kprof_label(KP_MODULE, 0, kp_text_of(module->build_id), kp_text_of(module->path), 0);
    else if (!module->label) /* a compiled object has no path, so its number keeps it distinct */
        module->label = kprof_label(KP_MODULE, 0, KP_NO_TEXT, KP_NO_TEXT, frame.module);
    return module->label ? pair_label(KP_NATIVE_FRAME, module->label, frame.offset) : 0;
}

/* Builds a stack from frame labels, given innermost first. Without room for a new label, the stack
 * ends at its deepest known frame. */
static uint32_t stack_label(const uint32_t *frames, unsigned count) {
    uint32_t stack = 0;
    while (count--) {
        if (!frames[count]) continue;
        uint32_t deeper = pair_label(KP_STACK, stack, frames[count]);
        if (!deeper) break;
        stack = deeper;
    }
    return stack;
}

static const kp_label *function_of(uint32_t frame_label) {
    return kprof_label_get(kprof_label_get(frame_label)->dev_id);
}

/* Returns the call path of the sample's open spans, as far as a sink saw them begin. */
static uint32_t span_path(const kp_sample *sample, int sink) {
    uint32_t path = kp_label_category(sample->parents[sink]) == KP_PATH ? sample->parents[sink] : 0;
    for (unsigned i = 0; i < sample->span_count; i++) {
        uint32_t label = sample->spans[i].label;
        /* Another thread's spans can change while they are read, so check that this is one. */
        if (kp_label_category(label) <= KP_COMPILE &&
            kp_sink_has_span(sink, label, sample->spans[i].epoch))
            path = kprof_label(KP_PATH, path, KP_NO_TEXT, KP_NO_TEXT, label);
    }
    return path;
}

/* Saves the source files and compiled objects of a stack's frames, if that is not done yet. */
static void save_files_of(uint32_t stack) {
    while (stack && kprof_label_get(stack)->line) {
        const kp_label *link = kprof_label_get(stack), *frame = kprof_label_get(link->line);
        stack = link->dev_id;
        if (!frame->dev_id) continue;
        const kp_label *owner = kprof_label_get(frame->dev_id);
        if (owner->category == KP_FUNCTION && owner->dev_id & KP_FUNCTION_OWN)
            save_source_file(kprof_label_get(owner->dev_id >> KP_FUNCTION_FILE_SHIFT)->file);
        bool is_compiled = owner->category == KP_MODULE && owner->line;
        kp_module *object = is_compiled ? kp_module_at(owner->line) : NULL;
        if (object && atomic_exchange(&object->saved_epoch, kp_saving_epoch) != kp_saving_epoch) {
            kp_attach(&writer, kp_sample_sinks, KP_ATTACHMENT_OBJECT, owner->id, KP_NO_TEXT,
                      object->object, latest_ns);
        }
    }
}

static void write_record(const labelled_sample *sample) {
    /* A stream must be in time order, and a wait is written later than it was last seen. */
    if (sample->time_ns > latest_ns) latest_ns = sample->time_ns;
    save_files_of(sample->python_stack);
    save_files_of(sample->native_stack);
    kp_field fields[] = {
        {KP_FIELD_WEIGHT, (uint64_t)sample->weight_ns},
        {KP_FIELD_NATIVE_STACK, sample->native_stack},
    };
    /* A weight that fits goes in the high half of the stack's field, which saves a slot. */
    bool is_packed = sample->native_stack && sample->weight_ns <= INT32_MAX;
    if (is_packed) fields[0] = (kp_field){fields[1].tag, fields[0].value << 32 | fields[1].value};
    kp_record record = {
        .kind = KP_STACK_SAMPLE,
        .flags = sample->flags,
        .excluded_sinks = (uint8_t)~kp_sample_sinks,
        .label = sample->python_stack,
        .upto = sample->epoch,
        .time_ns = latest_ns,
        .field_count = sample->native_stack && !is_packed ? 2 : 1,
        .fields = fields,
    };
    if (!record.label) /* the empty stack */
        record.label = kprof_label(KP_STACK, 0, KP_NO_TEXT, KP_NO_TEXT, 0);
    /* Written as a loop's worker writes its records: under a call path, on no track of spans. */
    writer.track.id = (uint32_t)sample->thread_id;
    memcpy(writer.parents, sample->paths, sizeof writer.parents);
    if (record.label) kp_write(&writer, &writer.loop_track, &record);
}

/* Returns whether samples should be written yet. They are held back while a process has no other
 * records and has done almost nothing. So an empty script leaves an empty trace, and an idle
 * helper process, which only imports and waits, leaves no file. */
static bool is_worth_writing(void) {
    for (int sink = 0; sink < KP_MAX_SINKS; sink++) {
        if (!(kp_sample_sinks >> sink & 1)) continue;
        int64_t weight_ns = kp_sink_is_workers(sink) ? held.work_ns : held.total_ns;
        if (weight_ns >= MIN_WEIGHT_NS || kp_sink_has_records(sink)) return true;
    }
    return false;
}

static void write_held_samples(void) {
    if (!held.count || !is_worth_writing()) return;
    for (unsigned i = 0; i < held.count; i++) write_record(&held.samples[i]);
    held.count = 0;
}

/* If the sample is of an import or a compilation, returns the index of the frame that started it,
 * and otherwise -1. The frames inside that are not kept: they are many, and seldom the same twice.
 * The program's own code does not count as an import, even while it is being imported. */
static int outermost_setup_frame(const kp_sample *sample, const uint32_t *frames) {
    bool is_compiling = false;
    for (unsigned i = 0; i < sample->span_count; i++)
        is_compiling |= kp_label_category(sample->spans[i].label) == KP_COMPILE;
    int outermost = -1;
    for (unsigned i = 0; i < sample->python_count; i++) {
        uint32_t flags = frames[i] ? function_of(frames[i])->dev_id : 0;
        if (flags & KP_FUNCTION_OWN) break;
        if (is_compiling || flags & KP_FUNCTION_IMPORTS) outermost = (int)i;
    }
    return outermost;
}

void kp_write_sample(kp_memory *memory, kp_sampled_thread *thread, const kp_sample *sample) {
    labelled_sample labelled = {
        .time_ns = sample->time_ns,
        .weight_ns = sample->weight_ns,
        .epoch = sample->epoch,
        .thread_id = thread->id,
        .flags = sample->flags | (thread->id == (pid_t)kprof_state.pid ? KP_SAMPLE_MAIN_THREAD : 0),
    };
    uint32_t frames[KP_MAX_PYTHON_FRAMES];
    for (unsigned i = 0; i < sample->python_count; i++)
        frames[i] = kp_python_frame_label(memory, sample->python[i]);
    if (sample->flags & KP_SAMPLE_BORROWED) thread->is_pool_worker = true;
    else if (sample->python_count && !(sample->flags & KP_SAMPLE_WAITING))
        thread->lockstep.latest_label = frames[0];

    int setup_frame = outermost_setup_frame(sample, frames);
    unsigned first = setup_frame < 0 ? 0 : (unsigned)setup_frame;
    labelled.python_stack = stack_label(frames + first, sample->python_count - first);
    if (setup_frame < 0) {
        for (unsigned i = 0; i < sample->native_count; i++)
            frames[i] = native_frame_label(sample->native[i]);
        labelled.native_stack = stack_label(frames, sample->native_count);
    }
    bool is_work = setup_frame < 0 && !(sample->flags & (KP_SAMPLE_WAITING | KP_SAMPLE_BORROWED));
    for (int sink = 0; sink < KP_MAX_SINKS; sink++)
        if (kp_sample_sinks >> sink & 1) labelled.paths[sink] = span_path(sample, sink);

    held.total_ns += sample->weight_ns;
    if (is_work) held.work_ns += sample->weight_ns;
    write_held_samples();
    if (is_worth_writing()) write_record(&labelled);
    else if (held.count < MAX_HELD_SAMPLES) held.samples[held.count++] = labelled;
}

static const kp_sample *oldest_sample(const kp_sampled_thread *thread) {
    return &thread->queue[thread->taken % KP_QUEUE_LENGTH];
}

void kp_write_queued_samples(kp_memory *memory) {
    round_number++;
    kprof_memory_prefetch(memory, memory->thread_id);
    write_held_samples();
    /* Leave later samples for the next round, or a fast enough program would never let it end. */
    int64_t until_ns = kp_now_without_thread();
    for (;;) {
        kp_sampled_thread *earliest = NULL;
        for (kp_sampled_thread *thread = kp_sampled_threads; thread; thread = thread->next)
            if (thread->id && thread->taken != thread->added &&
                (!earliest || oldest_sample(thread)->time_ns < oldest_sample(earliest)->time_ns))
                earliest = thread;
        if (!earliest) return;
        bool is_late = oldest_sample(earliest)->time_ns > until_ns;
        kp_write_sample(memory, earliest, oldest_sample(earliest));
        earliest->taken++;
        if (is_late) return;
    }
}

#endif
