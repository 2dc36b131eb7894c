/* The symmetric buffer and the parameters of the Mega MoE kernels. Both the C planner and the templates include this
 * file. */
#pragma once

#include "gemm/params.h"
#include "ptx/fault_board.h"

enum {
    MOE_MAX_RANKS = 16,
    MOE_BLOCK_ROWS = 16, /* Experts and tiles start at multiples of it in the pool, and arrivals are counted by it. */
    MOE_ROUTE_THREADS = 1024, /* One for each expert. */
    MOE_ROUTE_BLOCKS = 8,     /* At most. */
    MOE_COMBINE_THREADS = 1024,
    MOE_SEGMENT_BYTES = 4096, /* What a warp pulls of a token at once. */
    MOE_TABLE_BYTES = 1024    /* Shared memory in which warpgroups agree on each token's scale. */
};

/* The blocks of 128 channels in a row, each with a scale. The last may be short, but has its full room in the pool. */
#define MOE_SCALE_BLOCKS(channels) (((channels) + 127) / 128)

/* As in dgjit/moe.h, which device code cannot include. */
enum { NO_FAILURE, RANK_ABSENT, RANK_STALLED, BLOCKS_STALLED, SHAPES_DIFFER };

/* The points of a call at which every rank waits for all others. */
enum { BARRIER_COUNTED, BARRIER_ROUTED, BARRIER_COMPUTED, RANK_BARRIERS };

typedef union {
    unsigned long long bits;
    struct {
        unsigned char kind, reporter, culprit, unused;
        unsigned call;
    } is;
} MoeFailure;

/* The start of a buffer, and all that must be zero at first. It is the same for every shape, so ranks can compare
 * shapes here before they touch anything else of each other's. */
typedef struct {
    MoeFailure failure; /* The first, of any rank. It stays until a reset. */
    unsigned calls;
    int pool_rows, row_tiles; /* In use by this call. */
    unsigned claimed_units, claimed_rows;
    int tokens;        /* For exchange.cuh: those that this rank brings. */
    unsigned combined; /* And the last call that it ended. */
    int unused[23];
    /* From each rank: its count of calls in the high word, and its shape's fingerprint in the low one. */
    unsigned long long arrivals[RANK_BARRIERS][64];
} MoeHeader;

/* Where a row of the pool comes from, and its result goes to. */
typedef struct __attribute__((aligned(8))) {
    unsigned source; /* rank << 28 | slot << 23 | token, or all ones for padding. */
    float weight;
} PoolRow;

/* Rows of one expert for one cluster, of which each block along M takes `step`. */
typedef struct __attribute__((aligned(16))) {
    int row, rows, step, expert;
} RowTile;

/* Counters for each MOE_BLOCK_ROWS of the pool. */
typedef struct {
    unsigned pulled;    /* Rows that have arrived, padding included. */
    unsigned activated; /* For a tile that starts here: channels of h that are done, once for each consumer warp. */
} BlockCounts;

/* Byte offsets into every rank's buffer. */
typedef struct {
    long long sent;    /* int [experts]: this rank's pairs for each. */
    long long sources; /* PoolRow [pool] */
    long long tiles;   /* RowTile [pool / MOE_BLOCK_ROWS] */
    long long counts;  /* BlockCounts [pool / MOE_BLOCK_ROWS] */
    long long x, x_sf, topk_idx, topk_weights;
    long long l1_acts, l1_acts_sf, l2_acts, l2_acts_sf;
    long long slots; /* BF16 [topk, max tokens, H] */
    long long pool_idx, pool_weights, expert_map;
    long long end;
    int pool_tokens, max_tokens;
} MoeLayout;

/* What all kernels of a call know. */
typedef struct {
    char *buffer;
    long long distances[MOE_MAX_RANKS]; /* From this rank's buffer to each one's. */
    MoeLayout layout;
    long long timeout_ns;
    int rank, tokens, first_expert;
    unsigned fingerprint;
} MoeCall;

typedef struct {
    MoeCall call;
    int *received;
    int tile_m, cluster_m, row_grain, block_pairs;
} RouteParams;

/* The parameters of the experts' kernel: one for each of its policies. */

typedef struct {
    TmaParams pools[2]; /* Each linear's A. */
    MoeCall call;
    int claims_offset, staging_offset; /* In shared memory. */
    int eager_rows;                    /* Rows that each consumer warp pulls before its first tile. */
} PoolLoadParams;

typedef struct {
    MoeCall call;
    int scratch_offset, table_offset; /* In shared memory. */
    int fast_math;
    float limit;
} ExpertsEpilogueParams;

typedef struct {
    MoeHeader *header;
    const RowTile *tiles;
    Divisor across[2]; /* Each linear's cluster tiles along N. A gate and its up tile count as one. */
    Divisor chunk_units;
    unsigned chunk_downs; /* Of those. */
    ClaimParams claims;
} ExpertsScheduleParams;

typedef struct {
    MoeCall call;
    char *y;
    long long y_stride; /* In bytes. */
    FaultBoard *faults;
} CombineParams;

/* Strides count bytes. */
typedef struct {
    MoeCall call;
    int *received;
    const char *shared, *shared_gate; /* Each may be null. */
    char *y;
    long long shared_stride, y_stride;
    FaultBoard *faults;
    unsigned most_tokens, team_size;
} ExchangeParams;

typedef struct {
    char *start;
    long long bytes;
} ClearParams;

/* Strides count bytes. */
typedef struct {
    const char *x, *ids, *weights;
    char *buffer;
    MoeLayout layout;
    long long x_stride, ids_stride, weights_stride;
    unsigned tokens, unused;
} LoadTokensParams;
