#include "tuning/table.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Bounds the time that an entry takes to make: each row count lists the candidates twice. */
enum { MAX_ROWS_OF_AN_ENTRY = 8192 };

static op_problem shape_of(const op_call *call) {
    const call_range range = call_range_of(call);
    return call_with_rows(&range, 1).problem;
}

static void free_entry(tuned_entry *entry) {
    free(entry->foreign_call);
    free(entry->config);
}

dg_status tuned_table_add(tuned_table *table, const tuned_entry *entry) {
    if (table->count == TUNED_MAX_ENTRIES)
        return FAIL(DG_INVALID, "a tuned table holds at most %d entries", TUNED_MAX_ENTRIES);
    if (table->count == table->capacity) {
        const int capacity = table->capacity ? 2 * table->capacity : 16;
        tuned_entry *grown = realloc(table->entries, (size_t)capacity * sizeof *grown);
        table->entries = grown ? grown : table->entries;
        tuned_key *keys = grown ? realloc(table->keys, (size_t)capacity * sizeof *keys) : NULL;
        if (!keys)
            return FAIL(DG_OUT_OF_MEMORY, "no memory for %d tuned entries", capacity);
        table->keys = keys;
        table->capacity = capacity;
    }
    tuned_entry copy = *entry;
    copy.config = strdup(entry->config);
    copy.foreign_call = entry->foreign_call ? strdup(entry->foreign_call) : NULL;
    if (!copy.config || (entry->foreign_call && !copy.foreign_call)) {
        free_entry(&copy);
        return FAIL(DG_OUT_OF_MEMORY, "no memory for a tuned entry");
    }
    if (copy.range.call.op)
        copy.shape = shape_of(&copy.range.call);
    table->entries[table->count++] = copy;
    return DG_OK;
}

static uint64_t hash_of(const op_problem *shape, int sm_budget, bool batch_invariant) {
    return XXH3_64bits_withSeed(shape, sizeof *shape, 2 * (uint64_t)sm_budget + batch_invariant);
}

static int compare_keys(const void *left, const void *right) {
    const tuned_key *a = left, *b = right;
    return a->hash != b->hash ? (a->hash > b->hash ? 1 : -1)
                              : (a->min_rows > b->min_rows) - (a->min_rows < b->min_rows);
}

void tuned_table_index(tuned_table *table) {
    tuned_key *keys = table->keys;
    for (int i = 0; i < table->count; i++) {
        const tuned_entry *entry = &table->entries[i];
        keys[i] = (tuned_key){hash_of(&entry->shape, entry->sm_budget, entry->batch_invariant), entry->range.min_rows,
                              entry->range.max_rows, i};
    }
    if (table->count > 1)
        qsort(keys, (size_t)table->count, sizeof *keys, compare_keys);
    for (int i = 1; i < table->count; i++)
        if (keys[i].hash == keys[i - 1].hash)
            keys[i].reach = max64(keys[i].reach, keys[i - 1].reach);
}

void tuned_table_free(tuned_table *table) {
    for (int i = 0; i < table->count; i++)
        free_entry(&table->entries[i]);
    free(table->entries);
    free(table->keys);
    text_free(&table->path);
    *table = (tuned_table){0};
}

static int budget_of(const device_info *device) {
    return device->sm_budget < device->sm_count ? device->sm_budget : 0;
}

/* Planners are compared, not operators, since one call may go by two names. */
static bool serves_but_for_rows(const tuned_entry *entry, const op_definition *op, const op_problem *shape,
                                const device_info *device) {
    return entry->range.call.op && entry->range.call.op->candidates == op->candidates &&
           entry->sm_budget == budget_of(device) && entry->batch_invariant == device->batch_invariant &&
           memcmp(&entry->shape, shape, sizeof *shape) == 0;
}

static bool has_rows(const tuned_entry *entry, int64_t rows) {
    return entry->range.min_rows <= rows && rows <= entry->range.max_rows;
}

static bool names_a_candidate(const tuned_entry *entry, const op_call *call, const device_info *device,
                              op_config *config) {
    config_filter filter;
    config_candidate named, cheapest;
    if (config_filter_parse(call->op, entry->config, &filter) != DG_OK || !config_find(call, device, &filter, &named) ||
        !config_find(call, device, &(config_filter){0}, &cheapest) || !tuning_may_pick(named.cost, cheapest.cost))
        return false;
    *config = named.config;
    return true;
}

/* The number of keys that sort no later than `key`. */
static int count_keys_through(const tuned_table *table, const tuned_key *key) {
    int count = 0;
    for (int most = table->count; count < most;) {
        const int middle = (count + most) / 2;
        if (compare_keys(&table->keys[middle], key) <= 0)
            count = middle + 1;
        else
            most = middle;
    }
    return count;
}

/* Where entries overlap, the first in the table that names a candidate counts. */
bool tuned_table_find(const tuned_table *table, const op_call *call, const device_info *device, op_config *config) {
    if (!table || table->count == 0 || op_check(call, device) != DG_OK)
        return false;
    const op_problem shape = shape_of(call);
    const int64_t rows = op_rows(call);
    const uint64_t hash = hash_of(&shape, budget_of(device), device->batch_invariant);
    int first = table->count;
    for (int i = count_keys_through(table, &(tuned_key){hash, rows}) - 1;
         i >= 0 && table->keys[i].hash == hash && table->keys[i].reach >= rows; i--) {
        const tuned_entry *entry = &table->entries[table->keys[i].entry];
        if (table->keys[i].entry < first && has_rows(entry, rows) &&
            serves_but_for_rows(entry, call->op, &shape, device) && names_a_candidate(entry, call, device, config))
            first = table->keys[i].entry;
    }
    return first < table->count;
}

/* Takes the call's row count, and those below it, from the entries that have it. Returns the last row count below it
 * that another entry has, or -1. */
static int64_t make_room(tuned_table *table, const op_call *call, const device_info *device) {
    const op_problem shape = shape_of(call);
    const int64_t rows = op_rows(call);
    int64_t taken = -1;
    int kept = 0;
    for (int i = 0; i < table->count; i++) {
        tuned_entry *entry = &table->entries[i];
        const bool same = serves_but_for_rows(entry, call->op, &shape, device);
        if (same && entry->range.max_rows == rows) {
            free_entry(entry);
            continue;
        }
        if (same && has_rows(entry, rows))
            entry->range.min_rows = rows + 1;
        if (same && entry->range.max_rows < rows)
            taken = max64(taken, entry->range.max_rows);
        table->entries[kept++] = *entry;
    }
    table->count = kept;
    return taken;
}

typedef struct {
    config_candidate pick, fastest;
} rivals;

static bool find_rivals(const op_call *call, const device_info *device, const op_config *fastest, rivals *found) {
    const config_filter filter = config_filter_of(fastest);
    return op_check(call, device) == DG_OK && config_find(call, device, &(config_filter){0}, &found->pick) &&
           config_find(call, device, &filter, &found->fastest);
}

static bool same_config(const op_config *a, const op_config *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* The predictions at `other`, corrected by how far off they were where measured, still favour the fastest. */
static bool result_carries_over(const tuning_result *result, const rivals *measured, const rivals *other) {
    return same_config(&other->pick.config, &measured->pick.config) &&
           other->fastest.cost * measured->pick.cost * result->microseconds <=
               other->pick.cost * measured->fastest.cost * result->default_microseconds;
}

dg_status tuned_table_learn(tuned_table *table, const tuning_result *result, const device_info *device) {
    rivals measured, other;
    if (!find_rivals(&result->call, device, &result->fastest, &measured))
        return FAIL(DG_INVALID, "the fastest config is not a candidate of its call");
    const int64_t taken = make_room(table, &result->call, device);
    tuned_table_index(table);
    if (same_config(&measured.pick.config, &result->fastest))
        return DG_OK;

    call_range range = call_range_of(&result->call);
    const int64_t first = max64(max64(result->first_rows, taken + 1), range.max_rows - MAX_ROWS_OF_AN_ENTRY + 1);
    for (; range.min_rows > first; range.min_rows--) {
        const op_call fewer = call_with_rows(&range, range.min_rows - 1);
        if (!find_rivals(&fewer, device, &result->fastest, &other) || !result_carries_over(result, &measured, &other))
            break;
    }
    text config = {0};
    op_format_config(range.call.op, &result->fastest, &config);
    const tuned_entry entry = {.range = range,
                               .config = config.data,
                               .sm_budget = budget_of(device),
                               .batch_invariant = device->batch_invariant,
                               .microseconds = result->microseconds,
                               .default_microseconds = result->default_microseconds};
    const dg_status status =
        config.failed ? FAIL(DG_OUT_OF_MEMORY, "no memory for a tuned entry") : tuned_table_add(table, &entry);
    text_free(&config);
    tuned_table_index(table);
    return status;
}
