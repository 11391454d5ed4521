/* Labels for names that come anew with each event. A name seen lately takes no lock. */
#include "kokkos.h"

enum { RECENT_BITS = 12 };

/* Labels never change or move, so all threads can share these. Each name has two places. */
static const kp_label *_Atomic recent[1 << RECENT_BITS];

static inline uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

typedef uint64_t pair __attribute__((vector_size(16)));

static inline pair pair_at(const char *bytes) {
    pair words;
    memcpy(&words, bytes, sizeof words);
    return words;
}

/* Of every byte, as templates' names may differ anywhere; and with no multiplication in the loop. */
KP_INLINE uint64_t quick_hash(kp_text text) {
    uint64_t hash = text.size;
    if (text.size < 8) {
        for (size_t i = 0; i < text.size; i++) hash = hash << 8 | (uint8_t)text.bytes[i];
        return hash;
    }
    const char *end = text.bytes + text.size;
    if (text.size <= 16) return (hash + word_at(text.bytes)) * KP_HASH_FACTOR + word_at(end - 8);
    pair sum = pair_at(end - 16), weighted = sum; /* the second makes order matter */
    for (const char *at = text.bytes; at < end - 16; at += 16) weighted += sum += pair_at(at);
    pair both = sum + (weighted << 3) + (weighted >> 29);
    return (hash + both[0]) * KP_HASH_FACTOR + both[1];
}

KP_INLINE bool same(kp_text a, kp_text b) {
    if (a.size != b.size) return false;
    if (a.size < 8 || a.size > 16) return !a.size || memcmp(a.bytes, b.bytes, a.size) == 0;
    size_t last = a.size - 8;
    return word_at(a.bytes) == word_at(b.bytes) && word_at(a.bytes + last) == word_at(b.bytes + last);
}

const kp_label *kp_find_recent(uint8_t category, uint32_t dev_id, kp_text name, kp_text file) {
    uint64_t hash = quick_hash(name) + quick_hash(file) + ((uint64_t)dev_id << 8 | category);
    size_t place = (hash ^ hash >> 32) * KP_HASH_FACTOR >> (64 - RECENT_BITS);
    for (size_t way = 0; way < 2; way++) {
        const kp_label *label = atomic_load_explicit(&recent[place ^ way], memory_order_acquire);
        if (label && label->category == category && label->dev_id == dev_id &&
            same(name, label->name) && same(file, label->file))
            return label;
    }
    uint32_t id = kprof_label(category, dev_id, name, file, 0);
    const kp_label *label = id ? kprof_label_get(id) : NULL;
    recent[place ^ 1] = atomic_exchange(&recent[place], label);
    return label;
}
