/* The process's table of labels. A label is a name with its category and source location. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

static kp_label **by_id;   /* `capacity / 2` entries; id 0 is never used */
static kp_label **by_hash; /* `capacity` entries, open addressing */
static uint32_t count, capacity;

kp_text kp_text_clip(kp_text text, size_t limit) {
    if (text.size <= limit) return text;
    while (limit && (text.bytes[limit] & 0xC0) == 0x80) limit--; /* skip continuation bytes */
    return (kp_text){text.bytes, limit};
}

/* Adds a text to an FNV-1a hash. */
static uint64_t hash_text(uint64_t hash, kp_text text) {
    for (size_t i = 0; i < text.size; i++) hash = (hash ^ (uint8_t)text.bytes[i]) * 0x100000001B3;
    return hash;
}

static bool same_text(kp_text a, kp_text b) {
    return a.size == b.size && memcmp(a.bytes, b.bytes, a.size) == 0;
}

/* Returns the hash table's entry for a label, or the empty entry where it would go. */
static kp_label **find_entry(const kp_label *key) {
    for (uint64_t i = key->hash ^ key->hash >> 32;; i++) {
        kp_label **entry = &by_hash[i & (capacity - 1)];
        const kp_label *label = *entry;
        if (!label || (label->hash == key->hash && label->category == key->category &&
                       label->dev_id == key->dev_id && label->line == key->line &&
                       same_text(label->name, key->name) && same_text(label->file, key->file)))
            return entry;
    }
}

/* Doubles both tables when they have no room for another label. Returns false if memory ran out. */
static bool make_room(void) {
    if (count + 1 < capacity / 2) return true;
    uint32_t new_capacity = capacity ? capacity * 2 : 256;
    kp_label **ids = realloc(by_id, new_capacity / 2 * sizeof *ids);
    if (!ids) return false;
    by_id = ids;
    kp_label **hashes = calloc(new_capacity, sizeof *hashes);
    if (!hashes) return false;
    free(by_hash);
    by_hash = hashes;
    capacity = new_capacity;
    for (uint32_t id = 1; id <= count; id++) *find_entry(by_id[id]) = by_id[id];
    return true;
}

/* Returns a label's id, adding the label if it is new. Returns 0 if there are `limit` labels
 * already, or if memory ran out. The caller holds kp_lock. */
static uint32_t intern(kp_label key, uint32_t limit) {
    uint64_t seed = (key.line | (uint64_t)key.dev_id << 32) * KP_HASH_FACTOR;
    key.hash = hash_text(hash_text(seed, key.name), key.file);
    if (!make_room()) return 0;
    kp_label **entry = find_entry(&key);
    if (*entry) return (*entry)->id;

    kp_label *label = count < limit ? malloc(sizeof key + key.name.size + 1 + key.file.size) : NULL;
    if (!label) return 0;
    char *text = (char *)(label + 1);
    key.name.bytes = memcpy(text, key.name.bytes, key.name.size);
    text[key.name.size] = '\0';
    key.file.bytes = memcpy(text + key.name.size + 1, key.file.bytes, key.file.size);
    key.id = ++count;
    *label = key;
    by_id[count] = *entry = label;
    return count;
}

uint32_t kprof_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file, uint32_t line) {
    static const char overflow_name[] = "(too many names)";
    kp_label key = {.category = category, .dev_id = dev_id, .line = line};
    key.name = kp_text_clip(name, KP_MAX_NAME_BYTES);
    key.file = kp_text_clip(file, KP_MAX_FILE_BYTES);

    pthread_mutex_lock(&kp_lock);
    uint32_t id = intern(key, KP_MAX_LABELS);
    /* Past the limit, new names share one label for each category and device. */
    if (!id && category != KP_PATH) {
        key.name = (kp_text){overflow_name, sizeof overflow_name - 1};
        key.line = 0;
        /* A memory block's `file` is its memory space, which must be kept. */
        if (category != KP_MEMORY) key.file.size = 0;
        id = intern(key, 2 * KP_MAX_LABELS);
    }
    pthread_mutex_unlock(&kp_lock);
    return id;
}

uint32_t kp_label_find(uint8_t category, uint32_t dev_id, uint32_t line) {
    kp_label key = {.category = category, .dev_id = dev_id, .line = line};
    key.name = key.file = KP_NO_TEXT;
    pthread_mutex_lock(&kp_lock);
    uint32_t id = intern(key, 0);
    pthread_mutex_unlock(&kp_lock);
    return id;
}

uint8_t kp_label_category(uint32_t id) {
    pthread_mutex_lock(&kp_lock);
    uint8_t category = id && id <= count ? by_id[id]->category : UINT8_MAX;
    pthread_mutex_unlock(&kp_lock);
    return category;
}

size_t kprof_put_utf8(char *out, uint32_t code_point) {
    static const uint8_t lead_bytes[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t size = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, code_point >>= 6)
        out[i] = (char)(0x80 | (code_point & 0x3F));
    out[0] = (char)(lead_bytes[size] | code_point);
    return size;
}

const kp_label *kprof_label_get(uint32_t id) {
    pthread_mutex_lock(&kp_lock);
    const kp_label *label = by_id[id];
    pthread_mutex_unlock(&kp_lock);
    return label;
}
