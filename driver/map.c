/* A hash table from numbers to numbers, with linear probing. */
#include "driver.h"

static size_t home(const struct map *map, uint64_t key)
{
    return (size_t)(key * 0x9E3779B97F4A7C15u >> 32) & (map->capacity - 1);
}

/* The slot that holds `key`, or the empty one where it would go. */
static struct slot *find(const struct map *map, uint64_t key)
{
    size_t index = home(map, key);
    while (map->slots[index].key && map->slots[index].key != key)
        index = (index + 1) & (map->capacity - 1);
    return &map->slots[index];
}

static bool grow(struct map *map)
{
    struct map grown = {.capacity = map->capacity ? 2 * map->capacity : 64, .count = map->count};
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    for (size_t index = 0; index < map->capacity; index++)
        if (map->slots[index].key)
            *find(&grown, map->slots[index].key) = map->slots[index];
    free(map->slots);
    *map = grown;
    return true;
}

uintptr_t map_get(const struct map *map, uint64_t key)
{
    return map->count ? find(map, key)->value : 0;
}

bool map_put(struct map *map, uint64_t key, uintptr_t value)
{
    if (2 * map->count >= map->capacity && !grow(map))
        return false;
    struct slot *slot = find(map, key);
    map->count += !slot->key;
    *slot = (struct slot){key, value};
    return true;
}

void map_remove(struct map *map, uint64_t key)
{
    if (!map_get(map, key))
        return;
    size_t mask = map->capacity - 1, gap = (size_t)(find(map, key) - map->slots);
    /* A later entry moves into the gap if a search for it would stop there. */
    for (size_t index = (gap + 1) & mask; map->slots[index].key; index = (index + 1) & mask) {
        if (((index - home(map, map->slots[index].key)) & mask) >= ((index - gap) & mask)) {
            map->slots[gap] = map->slots[index];
            gap = index;
        }
    }
    map->slots[gap] = (struct slot){0, 0};
    map->count--;
}
