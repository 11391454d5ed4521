/* Kokkos's metadata. Kokkos declares it once, but every recording needs it, including one that
 * starts later or is paused. */
#include "kokkos.h"

#include <stdlib.h>

/* A list entry. The label's `name` is the key, and its `file` is the value. */
typedef struct metadata_entry {
    const kp_label *_Atomic label;
    struct metadata_entry *_Atomic next;
} metadata_entry;

/* Entries are never removed, so reading the list takes no lock. */
static metadata_entry *_Atomic entries;

static void write_metadata(const kp_label *label) {
    kp_thread *thread = kp_current_thread();
    if (thread) kp_write_metadata(thread, label->name, label->file, true);
}

void kp_kokkos_metadata(kp_text key, kp_text value) {
    uint32_t id = kprof_label(KP_METADATA_ITEM, 0, key, value, 0);
    if (!id) return;
    const kp_label *label = kprof_label_get(id);
    pthread_mutex_lock(&kp_lock);
    /* Replace the value of the entry with this key, or else append an entry. */
    metadata_entry *_Atomic *link = &entries;
    metadata_entry *entry;
    for (; (entry = *link); link = &entry->next) {
        kp_text known = entry->label->name;
        if (known.size == label->name.size && !memcmp(known.bytes, label->name.bytes, known.size))
            break;
    }
    if (!entry) entry = calloc(1, sizeof *entry);
    if (entry) {
        entry->label = label;
        *link = entry;
    }
    pthread_mutex_unlock(&kp_lock);
    write_metadata(label);
}

void kprof_kokkos_repeat_notes(void) {
    for (const metadata_entry *entry = entries; entry; entry = entry->next)
        write_metadata(entry->label);
}

void kokkosp_declare_metadata(const char *key, const char *value) {
    KP_FORWARD(declare_metadata, (key, value));
    if (kp_in_next_tool) return;
    char name[KP_MAX_FILE_BYTES] = "metadata:";
    size_t prefix_size = strlen(name);
    kp_text text = kp_text_clip(kp_text_of(key), sizeof name - prefix_size);
    memcpy(name + prefix_size, text.bytes, text.size);
    kp_kokkos_metadata((kp_text){name, prefix_size + text.size}, kp_text_of(value));

    kp_thread *thread = kp_recording_thread();
    if (!thread) return;
    kp_record record = {.kind = KP_METADATA, .upto = kp_live_epoch()};
    record.label = kprof_label(KP_METADATA_ITEM, 0, text, kp_text_of(value), 0);
    kp_native_emit(thread, &record, KP_METADATA_ITEM);
}
