/* The hash table of entries. It uses linear hashing: it grows by splitting one bucket at a time, so
 * the program never waits for a whole table to be rehashed. */
#include "table.h"

#include <stdlib.h>
#include <string.h>

enum {
    ENTRIES_PER_SLAB = 512,
    COLUMNS_SIZE = KP_MAX_COLUMNS * sizeof(int64_t),
    ENTRY_SIZE = sizeof(kp_entry_header) + COLUMNS_SIZE,
    FIRST_BUCKETS = 256,
};

void *kp_grow_array(kp_table *table, void *items, uint32_t *capacity, uint32_t count, size_t size) {
    if (count <= *capacity) return items;
    uint32_t larger = count + count / 2 + 3;
    char *moved = realloc(items, larger * size);
    if (!moved) {
        table->is_out_of_memory = true;
        return NULL;
    }
    memset(moved + *capacity * size, 0, (larger - *capacity) * size);
    *capacity = larger;
    return moved;
}

bool kp_table_init(kp_table *table) {
    table->bucket_count = table->bucket_capacity = FIRST_BUCKETS;
    table->buckets = calloc(FIRST_BUCKETS, sizeof *table->buckets);
    table->spare = calloc(1, ENTRY_SIZE);
    return table->buckets && table->spare;
}

void kp_table_free(kp_table *table) {
    for (uint32_t i = 0; i * ENTRIES_PER_SLAB < table->count; i++) free(table->slabs[i]);
    free(table->slabs);
    free(table->buckets);
    free(table->spare);
}

kp_entry_header *kp_table_at(const kp_table *table, uint32_t number) {
    char *slab = table->slabs[number / ENTRIES_PER_SLAB];
    return (kp_entry_header *)(slab + number % ENTRIES_PER_SLAB * ENTRY_SIZE);
}

static uint32_t hash_key(uint8_t type, const int64_t *key, size_t key_size) {
    uint64_t hash = type * KP_HASH_FACTOR;
    for (size_t i = 0; i < key_size; i++)
        hash = (hash ^ hash >> 32 ^ (uint64_t)key[i]) * KP_HASH_FACTOR;
    return (uint32_t)(hash >> 32);
}

/* Returns the largest power of two that is at most `number`. */
static uint32_t highest_bit(uint32_t number) { return UINT32_C(1) << (31 - __builtin_clz(number)); }

static kp_entry_header **bucket_of(const kp_table *table, uint32_t hash) {
    uint32_t half = highest_bit(table->bucket_count), index = hash & (2 * half - 1);
    return &table->buckets[index < table->bucket_count ? index : index - half];
}

static void add_to_bucket(kp_table *table, kp_entry_header *header) {
    kp_entry_header **bucket = bucket_of(table, header->hash);
    header->next = *bucket;
    *bucket = header;
}

/* Adds a bucket, which takes about half of the entries of an old one. Without memory for that, the
 * table only gets slower. */
static void split_bucket(kp_table *table) {
    if (table->bucket_count == table->bucket_capacity) {
        void *moved = realloc(table->buckets, 2 * sizeof *table->buckets * table->bucket_capacity);
        if (!moved) return;
        table->buckets = moved;
        table->bucket_capacity *= 2;
    }
    uint32_t old = table->bucket_count - highest_bit(table->bucket_count);
    kp_entry_header *header = table->buckets[old];
    table->buckets[old] = table->buckets[table->bucket_count++] = NULL;
    for (kp_entry_header *next; header; header = next) {
        next = header->next;
        add_to_bucket(table, header);
    }
}

static kp_entry_header *find(const kp_table *table, uint32_t hash, uint8_t type, const int64_t *key,
                             size_t key_size) {
    for (kp_entry_header *header = *bucket_of(table, hash); header; header = header->next) {
        if (header->hash != hash || header->type != type) continue;
        const int64_t *columns = (const int64_t *)(header + 1);
        size_t same = 0;
        while (same < key_size && columns[same] == key[same]) same++;
        if (same == key_size) return header;
    }
    return NULL;
}

void *kp_entry_find(const kp_table *table, uint8_t type, const int64_t *key, size_t key_size) {
    kp_entry_header *header = find(table, hash_key(type, key, key_size), type, key, key_size);
    return header ? header + 1 : NULL;
}

/* Returns a free entry, or NULL if memory ran out. */
static kp_entry_header *allocate(kp_table *table) {
    kp_entry_header *header = table->free_entries;
    if (header) {
        table->free_entries = header->next;
        return header;
    }
    if (table->count % ENTRIES_PER_SLAB == 0) {
        uint32_t index = table->count / ENTRIES_PER_SLAB;
        char **slabs = realloc(table->slabs, (index + 1) * sizeof *slabs);
        if (!slabs) return NULL;
        table->slabs = slabs;
        if (!(slabs[index] = malloc(ENTRIES_PER_SLAB * ENTRY_SIZE))) return NULL;
    }
    header = kp_table_at(table, table->count);
    *header = (kp_entry_header){.number = table->count++};
    if (table->count > table->bucket_count) split_bucket(table);
    return header;
}

void *kp_entry_get(kp_table *table, uint8_t type, const int64_t *key, size_t key_size) {
    uint32_t hash = hash_key(type, key, key_size);
    kp_entry_header *header = find(table, hash, type, key, key_size);
    if (!header) {
        if ((header = allocate(table))) {
            header->type = type;
            header->hash = hash;
            add_to_bucket(table, header);
        } else {
            table->is_out_of_memory = true;
            header = table->spare;
        }
        int64_t *columns = memset(header + 1, 0, COLUMNS_SIZE);
        for (size_t i = 0; i < key_size; i++) columns[i] = key[i];
    }
    if (type < KP_FIRST_UNSAVED_TYPE) kp_entry_touch(table, header + 1);
    return header + 1;
}

void kp_entry_remove(kp_table *table, void *entry) {
    kp_entry_header *header = (kp_entry_header *)entry - 1;
    if (header == table->spare) return;
    kp_entry_header **link = bucket_of(table, header->hash);
    while (*link != header) link = &(*link)->next;
    *link = header->next;
    header->type = KP_EMPTY_ENTRY;
    header->next = table->free_entries;
    table->free_entries = header;
    if (header->saved_slots) kp_entry_touch(table, entry);
}
