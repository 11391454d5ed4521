/* The table of live memory blocks, keyed by address. It is needed because an allocator's `free`
 * gets only the address, while a deallocation's record also has the size and the name. */
#include "internal.h"

#include <stdlib.h>

enum { SHARD_BITS = 5, SHARDS = 1 << SHARD_BITS };

/* A hash table with linear probing. Addresses are spread over several such shards, so that the
 * workers of a parallel loop seldom wait for the same lock. */
typedef struct {
    _Alignas(64) pthread_mutex_t lock;
    kp_block *blocks; /* an address of 0 marks an empty entry */
    size_t count, capacity;
} shard;

static shard shards[KP_BLOCK_SOURCES * SHARDS];

static uint64_t hash_of(uintptr_t address) {
    uint64_t hash = address * KP_HASH_FACTOR;
    return (hash ^ hash >> 32) * KP_HASH_FACTOR;
}

static shard *lock_shard(kp_source source, uintptr_t address) {
    shard *table = &shards[source * SHARDS + (hash_of(address) >> (64 - SHARD_BITS))];
    pthread_mutex_lock(&table->lock);
    return table;
}

/* Returns the index at which the search for an address starts. */
static size_t first_index(const shard *table, uintptr_t address) {
    return hash_of(address) >> 24 & (table->capacity - 1);
}

/* Returns the entry for an address, or the empty entry where it would go. */
static kp_block *find_entry(const shard *table, uintptr_t address) {
    size_t index = first_index(table, address);
    while (table->blocks[index].address && table->blocks[index].address != address)
        index = (index + 1) & (table->capacity - 1);
    return &table->blocks[index];
}

/* Doubles the table if it is three quarters full. Returns false if memory ran out. */
static bool make_room(shard *table) {
    if (table->count < table->capacity / 4 * 3) return true;
    kp_block *old = table->blocks;
    size_t old_capacity = table->capacity;
    size_t capacity = old_capacity ? old_capacity * 2 : 16;
    kp_block *blocks = calloc(capacity, sizeof *blocks);
    if (!blocks) return false;
    table->blocks = blocks;
    table->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i].address) *find_entry(table, old[i].address) = old[i];
    free(old);
    return true;
}

/* Removes the entry at index `gap`. Later entries are shifted back to fill the gap, so the table
 * needs no tombstones, however many blocks come and go. */
static void remove_entry(shard *table, size_t gap) {
    size_t mask = table->capacity - 1;
    for (size_t i = (gap + 1) & mask; table->blocks[i].address; i = (i + 1) & mask) {
        size_t preferred = first_index(table, table->blocks[i].address);
        if (((i - preferred) & mask) >= ((i - gap) & mask)) {
            table->blocks[gap] = table->blocks[i];
            gap = i;
        }
    }
    table->blocks[gap].address = 0;
    table->count--;
}

bool kp_blocks_add(kp_source source, const kp_block *block, kp_block *replaced) {
    shard *table = lock_shard(source, block->address);
    bool has_room = make_room(table);
    replaced->address = 0;
    if (has_room) {
        kp_block *entry = find_entry(table, block->address);
        if (entry->address) *replaced = *entry;
        else table->count++;
        *entry = *block;
    }
    pthread_mutex_unlock(&table->lock);
    return has_room;
}

bool kp_blocks_remove(kp_source source, uintptr_t address, kp_block *block) {
    shard *table = lock_shard(source, address);
    kp_block *entry = table->count ? find_entry(table, address) : NULL;
    bool found = entry && entry->address;
    if (found) {
        *block = *entry;
        remove_entry(table, (size_t)(entry - table->blocks));
    }
    pthread_mutex_unlock(&table->lock);
    return found;
}

bool kp_blocks_rename_array(uintptr_t address, uint32_t label, kp_block *block) {
    shard *table = lock_shard(KP_ARRAY_BLOCKS, address);
    kp_block *entry = table->count ? find_entry(table, address) : NULL;
    bool changed = entry && entry->address && entry->label != label;
    if (changed) {
        entry->label = label;
        *block = *entry;
    }
    pthread_mutex_unlock(&table->lock);
    return changed;
}

void kp_blocks_clear_arrays(void) {
    for (shard *table = shards; table < shards + SHARDS; table++) {
        pthread_mutex_lock(&table->lock);
        free(table->blocks);
        table->blocks = NULL;
        table->count = table->capacity = 0;
        pthread_mutex_unlock(&table->lock);
    }
}

static void before_fork(void) {
    for (int i = 0; i < KP_BLOCK_SOURCES * SHARDS; i++) pthread_mutex_lock(&shards[i].lock);
}

static void after_fork(void) {
    for (int i = 0; i < KP_BLOCK_SOURCES * SHARDS; i++) pthread_mutex_unlock(&shards[i].lock);
}

__attribute__((constructor)) static void on_load(void) {
    for (int i = 0; i < KP_BLOCK_SOURCES * SHARDS; i++) pthread_mutex_init(&shards[i].lock, NULL);
    pthread_atfork(before_fork, after_fork, after_fork);
}
