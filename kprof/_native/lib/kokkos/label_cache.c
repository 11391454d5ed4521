/* A lock-free cache of labels. Kokkos passes a name as a string with every event, so it must be
 * looked up every time. */
#include "kokkos.h"

enum { CACHE_BITS = 12 };

/* Labels never change or move, so all threads can share the cache. It is two-way associative: a
 * label is at the index that its hash gives, or at that index ^ 1. */
static const kp_label *_Atomic cache[1 << CACHE_BITS];

static inline uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

typedef uint64_t word_pair __attribute__((vector_size(16)));

static inline word_pair pair_at(const char *bytes) {
    word_pair words;
    memcpy(&words, bytes, sizeof words);
    return words;
}

/* Hashes every byte, since the names of C++ templates may differ anywhere. For speed, the loop only
 * adds. */
KP_INLINE uint64_t quick_hash(kp_text text) {
    uint64_t hash = text.size;
    if (text.size < 8) {
        for (size_t i = 0; i < text.size; i++) hash = hash << 8 | (uint8_t)text.bytes[i];
        return hash;
    }
    const char *end = text.bytes + text.size;
    if (text.size <= 16) return (hash + word_at(text.bytes)) * KP_HASH_FACTOR + word_at(end - 8);
    word_pair sum = pair_at(end - 16);
    /* A sum of the running sums, which makes the hash depend on the order of the bytes. */
    word_pair weighted = sum;
    for (const char *cursor = text.bytes; cursor < end - 16; cursor += 16) {
        sum += pair_at(cursor);
        weighted += sum;
    }
    word_pair mixed = sum + (weighted << 3) + (weighted >> 29);
    return (hash + mixed[0]) * KP_HASH_FACTOR + mixed[1];
}

/* Compares two texts. From 8 to 16 bytes, two overlapping words are faster than memcmp. */
KP_INLINE bool same_text(kp_text a, kp_text b) {
    if (a.size != b.size) return false;
    if (a.size < 8 || a.size > 16) return !a.size || memcmp(a.bytes, b.bytes, a.size) == 0;
    size_t last = a.size - 8;
    return word_at(a.bytes) == word_at(b.bytes) &&
           word_at(a.bytes + last) == word_at(b.bytes + last);
}

const kp_label *kp_cached_label(uint8_t category, uint32_t dev_id, kp_text name, kp_text file) {
    uint64_t hash = quick_hash(name) + quick_hash(file) + ((uint64_t)dev_id << 8 | category);
    size_t index = (hash ^ hash >> 32) * KP_HASH_FACTOR >> (64 - CACHE_BITS);
    for (size_t way = 0; way < 2; way++) {
        const kp_label *label = atomic_load_explicit(&cache[index ^ way], memory_order_acquire);
        if (label && label->category == category && label->dev_id == dev_id &&
            same_text(name, label->name) && same_text(file, label->file))
            return label;
    }
    uint32_t id = kprof_label(category, dev_id, name, file, 0);
    const kp_label *label = id ? kprof_label_get(id) : NULL;
    cache[index ^ 1] = atomic_exchange(&cache[index], label);
    return label;
}
