/* The loops of the analysis that touch every record. Each has a twin in NumPy, which is its
 * definition. A trace is untrusted, so every index from one is checked, and sums wrap. */
#ifndef KPROF_SCAN_H
#define KPROF_SCAN_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "format.h"

#define KP_RARE(x) __builtin_expect(!!(x), 0)

PyObject *kp_hash(PyObject *module, PyObject *args);
PyObject *kp_decode(PyObject *module, PyObject *args);
PyObject *kp_merge(PyObject *module, PyObject *args);
PyObject *kp_pair(PyObject *module, PyObject *args);
PyObject *kp_cover(PyObject *module, PyObject *args);
PyObject *kp_declare(PyObject *module, PyObject *args);

static inline size_t kp_words(const Py_buffer *buffer) { return (size_t)buffer->len / 8; }

/* A growing array of equal items. */
typedef struct {
    void *items;
    size_t count, capacity;
} kp_list;

/* Returns room for one more item, or NULL with MemoryError set. */
static inline void *kp_append(kp_list *list, size_t size) {
    if (KP_RARE(list->count == list->capacity)) {
        size_t capacity = list->capacity * 2 + 64;
        void *larger = PyMem_Realloc(list->items, capacity * size);
        if (!larger) return PyErr_NoMemory();
        list->items = larger;
        list->capacity = capacity;
    }
    return (char *)list->items + size * list->count++;
}

static inline PyObject *kp_bytes(const kp_list *list, size_t size) {
    return PyBytes_FromStringAndSize(list->items, (Py_ssize_t)(list->count * size));
}

/* A map from two words to a number other than 0. */
typedef struct {
    uint64_t first, second;
    size_t value;
} kp_entry;

typedef struct {
    kp_entry *entries;
    size_t count, mask;
    int shift; /* leaves as many of a hash's top bits as the mask has */
} kp_map;

bool kp_map_grow(kp_map *map);

/* Returns a key's entry, or the empty one where it belongs. */
static inline kp_entry *kp_find(const kp_map *map, uint64_t first, uint64_t second) {
    for (size_t at = (first * 0xD6E8FEB86659FD93 + second * KP_HASH_FACTOR) >> map->shift;; at++) {
        kp_entry *entry = &map->entries[at & map->mask];
        if ((entry->first == first && entry->second == second) || !entry->value) return entry;
    }
}

/* Fills the empty entry that `kp_find` gave. Returns false with MemoryError set. */
static inline bool kp_insert(kp_map *map, kp_entry *empty, kp_entry entry) {
    *empty = entry;
    /* A collision costs a mispredicted branch, so a map that fits the cache stays sparse. */
    return ++map->count * (map->mask < 1 << 15 ? 16 : 2) <= map->mask || kp_map_grow(map);
}

#endif
