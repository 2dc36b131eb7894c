/* The constants of cost.c, as CONSTANT(name, prior, fitted value). scripts/fit-cost-model writes the last column, for
 * the least time lost by picking the cheapest, and holds it near the prior where the times say little. A constant that
 * no training call depends on keeps its prior. The constants overlap, so none is the measured rate of its unit.
 * Times are in microseconds, rates in bytes or operations a microsecond, and areas in tiles of 64 x 128. */
// clang-format off

/* Starting a kernel. */
CONSTANT(LAUNCH, 0.768, 1.168)
CONSTANT(LAUNCH_PER_STAGE, 0.01, 0.005305)
CONSTANT(CLUSTER_LAUNCH, 0.319, 0.1815)
CONSTANT(MULTICAST_OF_A, 0.183, 0.4946)
CONSTANT(MULTICAST_OF_B, 0.183, 0.1843)
/* The prologue, if the next kernel's blocks find no room beside this one's. Less of it counts where blocks finish at
 * different times. */
CONSTANT(EXPOSED_PROLOGUE, 0.587, 0.648)
CONSTANT(PARTLY_EXPOSED_PROLOGUE, 0.098, 0.08603)
/* With that room, large clusters may land on SMs that already have a block. */
CONSTANT(CROWDED_SPLIT, 0.3, 0.09562)

/* The most that prefetching B saves, without and with that room. The second halves as B takes this long to read. */
CONSTANT(PREFETCH_WINDOW, 1.2, 4.652)
CONSTANT(EARLY_PREFETCH_WINDOW, 1, 3.518)
CONSTANT(EARLY_PREFETCH_HALVING, 4, 5.122)
/* With room, if the kernel before lets this one start late. */
CONSTANT(LATE_PREFETCH_WINDOW, 2, 2.451)
/* The latency that a prefetched K block hides, the weight of the saving where B is not the limit, and the share of its
 * time that a prefetch delays the kernel before. */
CONSTANT(PREFETCH_LATENCY, 0.05, 0.3952)
CONSTANT(PREFETCH_LEAST_WEIGHT, 0.3, 0.2102)
CONSTANT(PREFETCH_DELAY, 0.25, 0.4693)
CONSTANT(PANEL_PREFETCH_DELAY, 0.6, 0.8178)

/* One K block: in any main loop, then in each. */
CONSTANT(STEP, 0.02, 0.0361)
CONSTANT(LEAST_STEP, 0.123, 0.1033)
CONSTANT(BF16_PER_AREA, 0.135, 0.1169)
CONSTANT(FP8_PER_AREA, 0.186, 0.1509)
CONSTANT(FINE_B_GRAIN, 0.0293, 0.02596)
CONSTANT(ROW_SCALES_PER_AREA, 0.114, 0.06832)
CONSTANT(SHARED_ROW_SCALES_PER_AREA, 0.06, 0.04282)
/* Adding one group of fine scales: an FFMA for each sum, an FMUL too if both operands have scales by rows, and what
 * each 64 rows of A need besides. Then the share that is not hidden, with and without a second product, and a wait. */
CONSTANT(GROUP_PER_AREA, 0.041, 0.05256)
CONSTANT(GROUP_ROW_SCALES_PER_AREA, 0.085, 0.1801)
CONSTANT(GROUP, 0.008, 0.008841)
CONSTANT(GROUP_EXPOSED, 0.2, 0.1911)
CONSTANT(GROUP_EXPOSED_ALONE, 0.45, 0.468)
CONSTANT(GROUP_WAIT, 0.1, 0.1057)
/* The loops that convert B. */
CONSTANT(FP4_PER_AREA, 0.189, 0.1164)
CONSTANT(CONVERSION_PER_WARPGROUP, 0.141, 0.1634)
CONSTANT(TWO_PASSES, 1.75, 1.619)
CONSTANT(TWO_UNPACKED_PASSES, 2.6, 2.473)
CONSTANT(FP4_RUN_SHARE, 0.8, 0.8) /* Of the time of a K block, if it is not promoted. */
CONSTANT(LEAST_FP4_STEP, 0.282, 0.2934)
CONSTANT(DEQUANTIZE_PER_AREA, 0.24, 0.2022)
CONSTANT(DEQUANTIZE_LATENCY, 0.1, 0.08578)
CONSTANT(DEQUANTIZE_LATENCY_PER_AREA, 0.2, 0.3022)
CONSTANT(INT4_DECODING, 0.06, 0.08675)
CONSTANT(E2M1_DECODING, 0.085, 0.09861)
CONSTANT(E4M3_DECODING, 0.14, 0.1834)
CONSTANT(EXPOSED_DECODING, 0.4, 0.5043)
CONSTANT(WIDE_ALONE, 0.85, 0.6057)
CONSTANT(WIDE_IN_TURNS, 0.9, 0.7326)
CONSTANT(SECOND_PASS, 0.85, 1.248)
CONSTANT(INT4_FP8_PER_AREA, 0.13, 0.1191)
CONSTANT(INT4_FP8_PER_PANEL, 0.05, 0.04492)
CONSTANT(INT4_FP8_LATENCY, 0.12, 0.09552)
CONSTANT(INT4_FP8_LATENCY_PER_AREA, 0.2, 0.2055)
CONSTANT(INT4_FP8_DECODING, 0.04, 0.04718)

/* The loop's other limits. */
CONSTANT(LOAD_LATENCY, 1.03, 0.9945)
CONSTANT(GATHERED_STRIP, 0.0036, 0.0036) /* For each row. */
CONSTANT(SM_INTAKE, 173e3, 1.434e+05)
CONSTANT(POWER_LIMITED_RATE, 2170e6, 2.313e+09)
CONSTANT(L2_RATE, 7.68e6, 9.841e+06)
CONSTANT(A_WEIGHT_IN_L2, 0.584, 0.79)
/* Slowdowns of the whole loop: for blocks that share an SM, and for multicast of A in groups with a short last tile. */
CONSTANT(SHARED_SM_SLOWDOWN, 1, 1.025)
CONSTANT(FILLED_SM_SLOWDOWN, 0.98, 0.9943)
CONSTANT(SHORT_TILE_LOSS, 0.1, 0.09495)

/* What memory loses, for a share of the SMs that has no block, and more if the next kernel finds no room elsewhere. */
CONSTANT(IDLE_SM_LOSS, 0.132, 0.0833)
CONSTANT(IDLE_SM_LOSS_WITHOUT_ROOM, 0.1, 0.06857)
/* And for a share of the time that blocks have no tile, for a ring of very few stages, and for each stage. */
CONSTANT(UNEVEN_LOSS, 0.276, 0.2785)
CONSTANT(FILLED_UNEVEN_LOSS, 0.08, 0.1362)
CONSTANT(SHORT_RING_LOSS, 8, 7.898)
CONSTANT(LOSS_PER_STAGE, 0.001, 0.0004805)

/* Plain loads of B displace A and D, if those fit this share of L2. That costs a share of their bytes, and of B's. */
CONSTANT(KEPT_SHARE_OF_L2, 0.6, 0.4912)
CONSTANT(DISPLACED_SHARE, 0.5, 0.9919)
CONSTANT(UNSTREAMED_LOSS, 0.01, 0.01741)
/* Evict-first loads are crowded out once A and D take this share of L2. Then a share of B is read again: for each 128
 * rows of a tile, and for each further tile along M, without and with groups. */
CONSTANT(CROWDING_SHARE_OF_L2, 0.5, 0.3538)
CONSTANT(STREAMED_FETCH_MISSES, 0.05, 0.05823)
CONSTANT(STREAMED_TILE_MISSES, 0.1, 0.2541)
CONSTANT(STREAMED_GROUP_MISSES, 0.4, 0.3872)
/* With any loads, the share of B that a group's second tile reads from memory. */
CONSTANT(GROUP_REREAD_MISSES, 0.1, 0.192)
/* Raster groups: the share of L2 that one's rows of A may take, and the weights of reading A and B again. */
CONSTANT(RASTER_SHARE_OF_L2, 0.4, 0.4253)
CONSTANT(RASTER_A_WEIGHT, 0.5, 1.537)
CONSTANT(RASTER_B_WEIGHT, 0.3, 0.5978)

/* The results of a tile. */
CONSTANT(LAST_STORE_PER_AREA, 0.711, 0.9265)
CONSTANT(BF16_STORE_PER_AREA, 0.0827, 0.1675)
CONSTANT(NARROW_STORE_PER_AREA, 0.05, 0.09744)
CONSTANT(WAITING_BF16_STORE_PER_AREA, 0.15, 0.3682)
CONSTANT(FP32_STORE_PER_AREA, 1.04, 1.051)
CONSTANT(WAITING_FP32_STORE_PER_AREA, 1.95, 1.691)
CONSTANT(NEXT_TILE, 0.465, 0.7018)
CONSTANT(TURNS, 0.1, 0.1349)
CONSTANT(TURNS_PER_AREA, 0.4, 0.4836)
CONSTANT(SPLIT, 0.295, 0.1652)
CONSTANT(SPLIT_PER_AREA, 2.4, 2.349)

/* Batch-reduced products. Blocks outside clusters re-read at less cost, as if neighbours shared their requests. */
CONSTANT(UNCLUSTERED_REREAD_WEIGHT, 0.73, 0.9243)
CONSTANT(TWO_WARPGROUP_SLOWDOWN, 1.028, 1.02)
CONSTANT(CROWDED_CLUSTERS, 0.5, 0.4914)
/* With evict-first loads, some re-reads miss L2. Rows read 128 bytes at a time also cost more as the operands grow. */
CONSTANT(STREAMED_REREAD_MISSES, 0.095, 0.06227)
CONSTANT(STREAMED_ROW_LOSS, 0.061, 0.05137)
CONSTANT(STREAMED_ROW_LOSS_BYTES, 1e9, 1.189e+09)
/* The kernel that adds partial sums. */
CONSTANT(SUM_LAUNCH, 0.5, 0.3514)
CONSTANT(SUM_PER_PARTIAL, 0.075, 0.06427)
CONSTANT(SUM_RATE, 1.8e6, 2.613e+06)
CONSTANT(SUM_WITHOUT_PREFETCH, 0.89, 0.801)
CONSTANT(PARTIALS_SHARE_OF_L2, 0.17, 0.1276)
