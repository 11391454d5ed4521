/* The totals in memory: a hash table of entries. docs/internals/folded-format.md lists their types.
 *
 * An entry is handled as a pointer to its columns, which is one of format.h's kp_*_entry types. It
 * never moves, so a pointer to it is valid until it is removed. */
#ifndef KPROF_FOLD_TABLE_H
#define KPROF_FOLD_TABLE_H

#include "../internal.h"

/* Types of entry that only the fold needs. They are never saved in the file. */
enum {
    KP_FIRST_UNSAVED_TYPE = 128,
    KP_ENTRY_TRACK = KP_FIRST_UNSAVED_TYPE,
    KP_ENTRY_THREAD,
    KP_ENTRY_FIELD_VALUES,
    KP_ENTRY_WAITING_NODE,
    KP_ENTRY_WAITING_COUNT,
    KP_ENTRY_SPACE_NAME,
    KP_ENTRY_MEMORY_SHIFT,
    KP_ENTRY_METADATA,
};

/* What the table keeps in front of an entry's columns. */
typedef struct kp_entry_header {
    struct kp_entry_header *next;         /* in its hash bucket, or among the free entries */
    struct kp_entry_header *next_changed; /* if `is_changed` */
    uint32_t number, hash;
    uint8_t type;    /* KP_EMPTY_ENTRY if it is free */
    bool is_changed; /* since the last checkpoint */

    /* These describe the log's latest record with this number, unless that is an empty entry. */
    uint8_t saved_slots;     /* its length, or 0 if there is no such record */
    uint32_t saved_position; /* the low bits of its chunk's position */
    struct kp_entry_header *saved_before, *saved_after; /* the entries form a ring in that order */
} kp_entry_header;

typedef struct {
    char **slabs;   /* the entries, by number */
    uint32_t count; /* of the numbers that have been given out */
    kp_entry_header **buckets;
    uint32_t bucket_count, bucket_capacity;
    kp_entry_header *free_entries, *changed;
    uint32_t changed_count;
    /* Once memory has run out, the totals are wrong and must not be saved. New entries are then all
     * `spare`, so that callers need not check for NULL. */
    bool is_out_of_memory;
    kp_entry_header *spare;
} kp_table;

/* Expands to the two arguments `key` and `key_size`. */
#define KP_KEY(...) \
    (const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)

/* Prepares a table that is all zeros. Returns false if memory ran out. */
bool kp_table_init(kp_table *table);
void kp_table_free(kp_table *table);
kp_entry_header *kp_table_at(const kp_table *table, uint32_t number);

/* Returns an entry, or NULL if there is none. To change it, also call `kp_entry_touch`. */
void *kp_entry_find(const kp_table *table, uint8_t type, const int64_t *key, size_t key_size);
/* Returns an entry, which is marked as changed. The values of a new one are 0. */
void *kp_entry_get(kp_table *table, uint8_t type, const int64_t *key, size_t key_size);
void kp_entry_remove(kp_table *table, void *entry);

/* Marks an entry as changed, so that the next checkpoint saves it. */
static inline void kp_entry_touch(kp_table *table, void *entry) {
    kp_entry_header *header = (kp_entry_header *)entry - 1;
    if (KP_UNLIKELY(!header->is_changed)) {
        header->is_changed = true;
        header->next_changed = table->changed;
        table->changed = header;
        table->changed_count++;
    }
}

/* Makes sure that an array has at least `count` items, adding zeroed ones if necessary. Returns the
 * array, which may have moved, or NULL if memory ran out. The old array is then still valid. */
void *kp_grow_array(kp_table *table, void *items, uint32_t *capacity, uint32_t count, size_t size);

#endif
