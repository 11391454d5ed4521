/* The loops of the analysis that touch every record. Each also has a NumPy version, which defines
 * what it must return. A trace is untrusted input, so every index that comes from one is checked,
 * and sums are unsigned, so that overflow wraps around as it does in NumPy. */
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

/* The sizes, in words, of the structures in pair.c that Python reads. */
extern const size_t kp_frame_words, kp_span_words, kp_sum_words;

/* Returns the number of 64-bit words in a buffer. */
static inline size_t kp_words(const Py_buffer *buffer) { return (size_t)buffer->len / 8; }

/* A growable array of items that all have the same size. */
typedef struct {
    void *items;
    size_t count, capacity;
} kp_list;

/* Appends an uninitialised item of `size` bytes. Returns it, or NULL with MemoryError set. */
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

/* Returns a copy of a list, whose items have `size` bytes, as a Python bytes object. */
static inline PyObject *kp_bytes(const kp_list *list, size_t size) {
    return PyBytes_FromStringAndSize(list->items, (Py_ssize_t)(list->count * size));
}

/* An entry of a `kp_map`. It is empty if its value is 0. */
typedef struct {
    uint64_t first, second;
    size_t value;
} kp_entry;

/* A hash table from a key of two words to a number other than 0, with linear probing. */
typedef struct {
    kp_entry *entries;
    size_t count, mask;
    int shift; /* a hash shifted right by this is an index into `entries` */
} kp_map;

/* Allocates a new map's entries, or more for a full one. Returns false with MemoryError set. */
bool kp_map_grow(kp_map *map);

/* Returns a key's entry, or the empty one where it belongs. */
static inline kp_entry *kp_find(const kp_map *map, uint64_t first, uint64_t second) {
    for (size_t i = (first * 0xD6E8FEB86659FD93 + second * KP_HASH_FACTOR) >> map->shift;; i++) {
        kp_entry *entry = &map->entries[i & map->mask];
        if ((entry->first == first && entry->second == second) || !entry->value) return entry;
    }
}

/* Fills the empty entry that `kp_find` returned. Returns false with MemoryError set. */
static inline bool kp_insert(kp_map *map, kp_entry *empty, kp_entry entry) {
    *empty = entry;
    /* A collision costs a mispredicted branch, so a map that fits in the cache is kept sparse. */
    return ++map->count * (map->mask < 1 << 15 ? 16 : 2) <= map->mask || kp_map_grow(map);
}

#endif
