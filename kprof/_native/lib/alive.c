/* The blocks that are alive, by address. An allocator's `free` is told neither size nor name. */
#include "internal.h"

#include <stdlib.h>

enum { SHARD_BITS = 5, SHARDS = 1 << SHARD_BITS };

/* Open addressing. Several tables, so that the workers of a loop seldom wait for each other. */
typedef struct {
    _Alignas(64) pthread_mutex_t lock;
    kp_block *blocks; /* an address of 0 marks a free place */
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

static size_t home_of(const shard *table, uintptr_t address) {
    return hash_of(address) >> 24 & (table->capacity - 1);
}

/* The block at an address, or the free place where it would go. */
static kp_block *place_of(const shard *table, uintptr_t address) {
    size_t at = home_of(table, address);
    while (table->blocks[at].address && table->blocks[at].address != address)
        at = (at + 1) & (table->capacity - 1);
    return &table->blocks[at];
}

static bool make_room(shard *table) {
    if (table->count < table->capacity / 4 * 3) return true;
    kp_block *old = table->blocks;
    size_t old_capacity = table->capacity, capacity = old_capacity ? old_capacity * 2 : 16;
    kp_block *blocks = calloc(capacity, sizeof *blocks);
    if (!blocks) return false;
    table->blocks = blocks;
    table->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i].address) *place_of(table, old[i].address) = old[i];
    free(old);
    return true;
}

/* Later entries move up into the gap, so a table that churns never fills with tombstones. */
static void vacate(shard *table, size_t gap) {
    size_t mask = table->capacity - 1;
    for (size_t at = (gap + 1) & mask; table->blocks[at].address; at = (at + 1) & mask) {
        size_t home = home_of(table, table->blocks[at].address);
        if (((at - home) & mask) >= ((at - gap) & mask)) {
            table->blocks[gap] = table->blocks[at];
            gap = at;
        }
    }
    table->blocks[gap].address = 0;
    table->count--;
}

bool kp_alive_put(kp_source source, const kp_block *block, kp_block *replaced) {
    shard *table = lock_shard(source, block->address);
    bool fits = make_room(table);
    replaced->address = 0;
    if (fits) {
        kp_block *place = place_of(table, block->address);
        if (place->address) *replaced = *place;
        else table->count++;
        *place = *block;
    }
    pthread_mutex_unlock(&table->lock);
    return fits;
}

bool kp_alive_take(kp_source source, uintptr_t address, kp_block *block) {
    shard *table = lock_shard(source, address);
    kp_block *place = table->count ? place_of(table, address) : NULL;
    bool found = place && place->address;
    if (found) {
        *block = *place;
        vacate(table, (size_t)(place - table->blocks));
    }
    pthread_mutex_unlock(&table->lock);
    return found;
}

bool kp_alive_rename(uintptr_t address, uint32_t label, kp_block *block) {
    shard *table = lock_shard(KP_ARRAY_BLOCKS, address);
    kp_block *place = table->count ? place_of(table, address) : NULL;
    bool changed = place && place->address && place->label != label;
    if (changed) {
        place->label = label;
        *block = *place;
    }
    pthread_mutex_unlock(&table->lock);
    return changed;
}

void kp_alive_clear(void) {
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
