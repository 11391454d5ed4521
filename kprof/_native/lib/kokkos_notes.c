/* Kokkos's metadata. It comes once, but holds for every recording, however late or paused. */
#include "kokkos.h"

#include <stdlib.h>

typedef struct note {
    const kp_label *_Atomic fact;
    struct note *_Atomic next;
} note;

static note *_Atomic notes; /* they are never removed, so reading takes no lock */

static void write_note(const kp_label *fact) {
    kp_thread *thread = kp_current_thread();
    if (thread) kp_meta(thread, fact->name, fact->file, true);
}

void kp_kokkos_note(kp_text key, kp_text value) {
    uint32_t id = kprof_label(KP_FACT, 0, key, value, 0);
    if (!id) return;
    const kp_label *fact = kprof_label_get(id);
    pthread_mutex_lock(&kp_lock);
    note *_Atomic *place = &notes, *at;
    for (; (at = *place); place = &at->next) {
        kp_text known = at->fact->name;
        if (known.size == fact->name.size && !memcmp(known.bytes, fact->name.bytes, known.size)) break;
    }
    if (at || (at = calloc(1, sizeof *at))) {
        at->fact = fact;
        *place = at;
    }
    pthread_mutex_unlock(&kp_lock);
    write_note(fact);
}

void kprof_kokkos_repeat_notes(void) {
    for (const note *at = notes; at; at = at->next) write_note(at->fact);
}

void kokkosp_declare_metadata(const char *key, const char *value) {
    KP_PASS_ON(declare_metadata, (key, value));
    if (kp_in_next_tool) return;
    char name[KP_MAX_FILE_BYTES] = "metadata:";
    size_t start = strlen(name);
    kp_text text = kp_text_clip(kp_text_of(key), sizeof name - start);
    memcpy(name + start, text.bytes, text.size);
    kp_kokkos_note((kp_text){name, start + text.size}, kp_text_of(value));

    kp_thread *thread = kp_watched_thread();
    if (!thread) return;
    kp_record record = {.kind = KP_METADATA, .upto = kp_live_epoch()};
    record.label = kprof_label(KP_FACT, 0, text, kp_text_of(value), 0);
    kp_native_emit(thread, &record, KP_FACT);
}
