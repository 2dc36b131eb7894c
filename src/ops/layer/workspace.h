/* How the chain takes tokens in chunks, and where one chunk's tensors lie in the workspace. */
#pragma once

#include "ops/layer/formats.h"

typedef struct {
    int64_t passes;
    int64_t tokens;       /* In each pass but the last, which may have fewer. */
    int64_t class_tokens; /* At least `tokens`, and under twice as many. The same throughout a size class of T. */
} layer_chunks;

layer_chunks layer_chunks_of(const layer_problem *layer);

/* Offsets in the workspace. */
typedef struct {
    uint64_t input, scales, output, offsets;
} linear_places;

typedef struct {
    uint64_t offsets, slot_rows, counts, gates, row_tokens, progress; /* As in routing_params and gather_params. */
    linear_places linears[LAYER_LINEARS];
} layer_places;

/* The counters of progress are the first linear's, then the second's. */
int64_t layer_first_sweep_counter(const layer_problem *layer, int64_t tokens);
int64_t layer_progress_count(const layer_problem *layer, int64_t tokens);

layer_places layer_reserve_workspace(op_plan *plan, const layer_problem *layer, int64_t tokens);
