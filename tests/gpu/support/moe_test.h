/* Ranks of a Mega MoE layer in one process: each has a buffer, a stream and its share of the SMs. */
#pragma once

#include "gpu/support/gpu_test.h"
#include "harness/gpu_internal.h"
#include "harness/moe/layer.h"

enum { TEAM_MAX_RANKS = 4, TEAM_TIMEOUT_MS = 10000 };

typedef struct {
    moe_layer *layer;
    moe_shape shape;
    int64_t first_token[TEAM_MAX_RANKS];
    void *buffers[TEAM_MAX_RANKS];
    dg_mega_moe_args args[TEAM_MAX_RANKS];
    dg_queue queues[TEAM_MAX_RANKS];
    char *y;        /* BF16, for all the layer's tokens. */
    char *received; /* int32 [E] */
} rank_team;

/* Resets the GPU's arena. The call's `tokens` counts those of all ranks. */
__attribute__((format(printf, 2, 3))) void make_layer(moe_layer *layer, const char *call_format, ...);
size_t y_bytes(const moe_layer *layer, int64_t tokens);

/* Rank r takes the next tokens[r] of the layer's tokens. Loads the kernels, since a load can wait for running ones. */
void team_create(rank_team *team, moe_layer *layer, int ranks, const int64_t *tokens);
/* Fills the buffers' inputs, poisons y and zeroes the counts. */
void team_load(const rank_team *team);
void team_launch(const rank_team *team, int rank);
dg_status team_check(const rank_team *team, int rank, dg_moe_failure *failure);
/* Loads, launches every rank, and waits for them to succeed. */
void team_run(const rank_team *team);

/* The whole layer's y from one rank, which the reference has passed. */
const void *run_on_one_rank(moe_layer *layer);
void assert_same_bytes(const void *a, const void *b, size_t bytes);
/* The team's y has the bits of `expected`, its counts are right, and nothing was written out of bounds. */
void assert_team_right(const rank_team *team, const void *expected);
