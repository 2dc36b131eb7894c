/* Predicts a GEMM's time, well enough to rank configs. */
#pragma once

#include "ops/gemm/config.h"
#include "ops/gemm/network.h"

enum { GEMM_MAX_CLUSTER = 8 };

/* How a config's work falls on the GPU. */
typedef struct {
    double cluster_tiles; /* Expected, where groups are only known on the GPU. */
    int64_t waves;        /* Tiles for the busiest block. */
    int64_t tile_blocks;  /* K blocks for a block's part of a tile. */
    int resident;         /* Blocks that fit an SM together. */
    bool fills_sms;       /* It has several on each, which take several tiles. */
} gemm_load;

/* SMs that clusters of this size can fill. */
int gemm_usable_sms(const device_info *device, int cluster_size);

/* What the costs of all of a problem's configs share. */
typedef struct {
    const gemm_problem *gemm;
    const device_info *device;
    const gemm_format *format;
    int a_row, b_row; /* Bytes of a row in one K block. */
    int64_t k_blocks;
    int usable_sms[GEMM_MAX_CLUSTER + 1]; /* By the size of a cluster. */
    int deepest_prefetch;                 /* In K blocks. */
    bool d_streams;                       /* D is too large to stay in L2. */
    bool pairs_odd_tiles;                 /* Blocks that share a group's B do: see schedule_row_groups.cuh. */
    bool fetches_widely;                  /* A load of B brings more of its rows into L2. */
    double a, b, d;                       /* Bytes of each operand, in a typical call. */
    double time_per_byte, slowest_byte;   /* Of memory: at its peak, and with every loss. */
    double share_of_an_sm;                /* Of the GPU. */
    double most_ring_loss;                /* The most that a ring adds to a byte's time, by its length and its size. */
    /* For plain loads of B, the share of A and D that L2 would have kept. For evict-first ones, how crowded they are.
     */
    double kept, crowded;
    bool is_corrected;        /* See correction.h. */
    network_units correction; /* Set only then. */
} gemm_model;

gemm_model gemm_model_for(const gemm_problem *gemm, const device_info *device);

/* One K block of a tile: its time on the tensor cores and in conversion, and the least that it takes alone. */
typedef struct {
    double busy, least;
    double decoding; /* Adds to `least`, more so with each block on the SM: they wait for the same units. */
} gemm_step;

/* `area` is that of the rows that the tile multiplies, in tiles of 64 x 128. */
gemm_step gemm_step_for(const gemm_model *model, const gemm_tile *tile, double area);

/* What the costs of all configs with one tile and one multicast share. */
typedef struct {
    const gemm_model *model;
    double m_tiles, n_tiles; /* Of whole clusters, in one batch or a typical group. */
    double loaded_rows;      /* Of A, in a typical tile. */
    gemm_step step;
    double intake, gathering, powering; /* A K block's time to enter an SM, to be gathered, and at the power limit. */
    double step_from_l2;                /* A K block's bytes, by how much they load L2. */
    double neighbours_share[2];         /* Of those, if neighbours read the same A, and if the same B. */
    double from_memory[2];              /* The call's bytes, by `b_streams`. */
    double area;                        /* Of the tile. */
    double prefetch_time;               /* For a block to read its part of one K block of B. */
    const gemm_kernel *kernel;
} gemm_tiling;

/* `kernel` is that of the config's tile. Of the rest of the config, only the multicast counts. It fills `tiling` in
 * place, as a copy would wait for the stores that have just set it. */
void gemm_fill_tiling(const gemm_model *model, const gemm_kernel *kernel, const gemm_config *config,
                      gemm_tiling *tiling);

static inline gemm_tiling gemm_tiling_for(const gemm_model *model, const gemm_kernel *kernel,
                                          const gemm_config *config) {
    gemm_tiling tiling;
    gemm_fill_tiling(model, kernel, config, &tiling);
    return tiling;
}

/* At most the `step_from_l2` of any of the tile's tilings, less the neighbours' share. For a product without groups
 * that is not batch-reduced, and has so many tiles along M. */
double gemm_least_step_from_l2(const gemm_model *model, const gemm_tile *tile, double m_tiles);

/* The times that a main loop would take under each limit but memory's. */
typedef struct {
    double multiplying, waiting, intake, gathering, refilling, l2, power;
} gemm_limits;

/* The parts of a config's time, in microseconds. They hold for every setting of its hints to L2, which are
 * `raster_height`, `b_streams` and `prefetch_blocks`, so each of those costs the planner only a few operations. A
 * batch-reduced product has no such choice: its `b_streams` also sets its stages. */
typedef struct {
    double outside_loop, results; /* The second is part of the first. */
    gemm_limits limits;
    double other_limits; /* The sum of their fourth powers. */
    double loop_slowdown;
    double memory[2];                                        /* By `b_streams`. */
    double a_again, b_again;                                 /* Reading either operand from memory once more. */
    double a_in_l2;                                          /* A, over the room that L2 has for it. */
    double m_tiles, batch_waves;                             /* In one batch. */
    int64_t waves, tile_blocks;                              /* As in the load. */
    double prefetch_window, prefetch_saving, prefetch_delay; /* The last two for each K block. */
    double per_sm, spare_places;                             /* Blocks on the busiest SM, and room there for more. */
    bool next_starts_late;
    bool leaves_room; /* All the next kernel's blocks can start beside this one's. */
} gemm_estimate;

/* In place too. */
void gemm_estimate_for(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load,
                       gemm_estimate *estimate);
/* With one raster group, and no prefetch. */
double gemm_cost_in_one_band(const gemm_estimate *estimate, bool b_streams);
/* A config's cost is the sum of these two, times any correction. */
double gemm_cost_without_prefetch(const gemm_estimate *estimate, int raster_height, bool b_streams);
double gemm_cost_of_prefetch(const gemm_estimate *estimate, int prefetch_blocks);

/* Less than any config of a tile costs, under any SM budget: without and with a split of K over blocks. */
typedef struct {
    double whole, split;
    double outside_part, alone; /* With a split: the time besides a block's main loop, and the loop of a whole tile. */
} gemm_floors;

gemm_floors gemm_floors_for(const gemm_model *model, const gemm_tile *tile);

static inline double gemm_least_floor(gemm_floors floors) {
    return floors.whole < floors.split ? floors.whole : floors.split;
}

/* For the configs with this split. */
static inline double gemm_floor_at(const gemm_floors *floors, int split) {
    const double in_parts = floors->outside_part + floors->alone / split;
    return split == 1 ? floors->whole : in_parts > floors->split ? in_parts : floors->split;
}

/* Less than any config of a tiling costs. It counts L2, and is only worth its time for a batch-reduced product. */
double gemm_reduced_floor(const gemm_tiling *tiling, const gemm_config *config);

/* The least time that a block takes for so many K blocks. */
static inline double gemm_least_steps_time(const gemm_tiling *tiling, int64_t tile_blocks) {
    return (double)tile_blocks * tiling->step.least;
}

/* Without and with `b_streams`. */
typedef struct {
    double plain, streaming;
} gemm_least_costs;

/* Less than a config costs, whatever its stages, scratch and other hints, with at most the load's `resident`. It takes
 * the quick parts of the estimate, and the best case of the others. They may be infinite where they are above `bound`.
 */
gemm_least_costs gemm_least_costs_for(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load,
                                      double bound);
