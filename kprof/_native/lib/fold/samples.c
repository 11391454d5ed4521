/* Folding the samples of the line sampler, and those of pyinstrument's hook.
 *
 * kprof/analysis/aggregate/samples.py explains how the hook's time is divided among spans. */
#include "totals.h"

enum { NO_STACK_YET = 0 };

/* Two types of entry list the nodes that have time which waits for a thread's next sample. */
typedef struct {
    int64_t thread, count;
} waiting_count_entry;

typedef struct {
    int64_t thread, index, node;
} waiting_node_entry;

void kp_fold_stack_sample(kp_totals *totals, const kp_fold_context *context,
                          const kp_slot *record) {
    totals->process->last_sample_ns = kp_max(totals->process->last_sample_ns, context->time_ns);
    int64_t packed = kp_max(kp_field_of(record, KP_FIELD_NATIVE_STACK), 0);
    int64_t weight_ns = packed >> 32 ? packed >> 32 : kp_field_of(record, KP_FIELD_WEIGHT);
    if (weight_ns <= 0 || weight_ns > KP_MAX_SAMPLE_WEIGHT_NS) return;
    kp_stack_samples_entry *sums = kp_entry_get(
        &totals->table, KP_ENTRY_STACK_SAMPLES,
        KP_KEY(kp_ref_of(record), (uint32_t)packed, context->path, kp_flags_of(record)));
    sums->count++;
    sums->weight_ns += weight_ns;
}

/* If the hook has sampled the thread, gives the open span the time that no span has yet. That is
 * done only if at least `min_elapsed_ns` have passed since the thread's last sample. */
static void divide_time(kp_totals *totals, kp_fold_context *context, int64_t min_elapsed_ns) {
    kp_table *table = &totals->table;
    int64_t thread = context->thread;
    kp_hook_thread_entry *state = kp_entry_find(table, KP_ENTRY_HOOK_THREAD, KP_KEY(thread));
    if (!state) return;
    int64_t elapsed_ns = context->time_ns - state->last_sample_ns;
    if (elapsed_ns < min_elapsed_ns || elapsed_ns <= state->divided_ns) return;
    int64_t node = kp_enclosing_node(totals, context, 0);
    kp_hook_time_entry *time =
        kp_entry_get(table, KP_ENTRY_HOOK_TIME, KP_KEY(NO_STACK_YET, node, thread));
    if (!time->sampled_ns) {
        waiting_count_entry *waiting = kp_entry_get(table, KP_ENTRY_WAITING_COUNT, KP_KEY(thread));
        int64_t index = waiting->count++;
        waiting_node_entry *item =
            kp_entry_get(table, KP_ENTRY_WAITING_NODE, KP_KEY(thread, index));
        item->node = node;
    }
    time->sampled_ns += elapsed_ns - state->divided_ns;
    kp_entry_touch(table, state);
    state->divided_ns = elapsed_ns;
}

void kp_divide_hook_time(kp_totals *totals, kp_fold_context *context) {
    if (totals->hooked_threads.count && !context->path)
        divide_time(totals, context, KP_SAMPLE_INTERVAL_NS);
}

/* Gives a thread's waiting time to `stack`, or discards it if that is NO_STACK_YET. */
static void end_waiting(kp_table *table, int64_t thread, uint32_t stack) {
    waiting_count_entry *waiting = kp_entry_find(table, KP_ENTRY_WAITING_COUNT, KP_KEY(thread));
    if (!waiting) return;
    for (int64_t index = 0; index < waiting->count; index++) {
        waiting_node_entry *item =
            kp_entry_get(table, KP_ENTRY_WAITING_NODE, KP_KEY(thread, index));
        kp_hook_time_entry *time =
            kp_entry_get(table, KP_ENTRY_HOOK_TIME, KP_KEY(NO_STACK_YET, item->node, thread));
        if (stack != NO_STACK_YET) {
            kp_hook_time_entry *sum =
                kp_entry_get(table, KP_ENTRY_HOOK_TIME, KP_KEY(stack, item->node, 0));
            sum->sampled_ns += time->sampled_ns;
        }
        kp_entry_remove(table, time);
        kp_entry_remove(table, item);
    }
    kp_entry_remove(table, waiting);
}

void kp_fold_hook_sample(kp_totals *totals, kp_fold_context *context, uint32_t stack) {
    kp_table *table = &totals->table;
    divide_time(totals, context, 0);
    end_waiting(table, context->thread, stack);
    kp_hook_thread_entry *state =
        kp_entry_get(table, KP_ENTRY_HOOK_THREAD, KP_KEY(context->thread));
    state->last_sample_ns = context->time_ns;
    state->divided_ns = 0;

    int64_t forgotten = kp_use_id(&totals->hooked_threads, context->thread, KP_MAX_FOLDED_THREADS);
    if (forgotten < 0) return;
    kp_entry_remove(table, kp_entry_get(table, KP_ENTRY_HOOK_THREAD, KP_KEY(forgotten)));
    end_waiting(table, forgotten, NO_STACK_YET);
}
