/* A tuned table: for some calls, the candidate that was measured to beat the planner's pick. It only ever chooses among
 * the planner's candidates, so whatever it holds, calls stay right and need no kernel that warm-up leaves out. */
#pragma once

#include "manifest/call.h"
#include "ops/config.h"

enum { TUNED_MAX_ENTRIES = 65536 };

typedef struct {
    call_range range;   /* Without an operator if this release does not have it. */
    char *foreign_call; /* Then the call's text, which is kept for the release that does. Otherwise null. */
    char *config;       /* "name=value ...". Names may come and go between releases, so it is read on use. */
    int sm_budget;      /* 0: every SM. */
    bool batch_invariant;
    double microseconds, default_microseconds; /* At the range's last row count. 0: unknown. */
    op_problem shape;                          /* The same for calls that differ only in rows, strides and padding. */
} tuned_entry;

/* An entry's place in the order of search: by the hash of all but its rows, then by its first row count. */
typedef struct {
    uint64_t hash;
    int64_t min_rows;
    int64_t reach; /* The last row count of this entry or of any before it with the same hash. */
    int entry;
} tuned_key;

/* Start from {0}, which is an empty table. */
typedef struct {
    tuned_entry *entries;
    tuned_key *keys; /* One for each entry. */
    int count, capacity;
    text path; /* Where it was read from, if anywhere. */
} tuned_table;

/* Copies the entry and its strings, and sets `shape`. A search needs tuned_table_index first. */
dg_status tuned_table_add(tuned_table *table, const tuned_entry *entry);
void tuned_table_index(tuned_table *table);
void tuned_table_free(tuned_table *table);

/* Sets `config` to the candidate that the table names for the call. An entry that names none is passed over. A null
 * table has no entries. */
bool tuned_table_find(const tuned_table *table, const op_call *call, const device_info *device, op_config *config);

/* See config_sink. */
static inline bool tuning_may_pick(double cost, double cheapest_cost) {
    return cost <= 1000 * cheapest_cost;
}

/* What timing one call's candidates found. */
typedef struct {
    op_call call;
    int64_t first_rows; /* The result says nothing of fewer rows. */
    op_config fastest;  /* May be the planner's pick. */
    double microseconds, default_microseconds;
} tuning_result;

/* Replaces what the table says of the call. A new entry also takes in smaller row counts, for as long as the planner
 * offers the same two configs and its predictions would keep their measured order. */
dg_status tuned_table_learn(tuned_table *table, const tuning_result *result, const device_info *device);
