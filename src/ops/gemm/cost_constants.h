/* The model's constants, as CONSTANT(name, prior, fitted value). scripts/fit-cost-model writes the last column, for
 * the least time lost by picking the cheapest, and holds it near the prior where the times say little. A constant that
 * no training call depends on keeps its prior. The constants overlap, so none is the measured rate of its unit.
 * Times are in microseconds, rates in bytes or operations a microsecond, and areas in tiles of 64 x 128. */
// clang-format off

/* Starting a kernel. */
CONSTANT(LAUNCH, 1.5, 1.592)
CONSTANT(LAUNCH_PER_STAGE, 0.0099, 0.006552)
/* For each block on an SM but the first: in a single wave, and where they fill it. */
CONSTANT(SECOND_BLOCK, 0.048, 0.04145)
CONSTANT(FILLING_BLOCK, 0.21, 0.1667)
/* Clusters. */
CONSTANT(CLUSTER_LAUNCH, 0.087, 0.07347)
CONSTANT(MULTICAST_OF_A, 0.08, 0.07384)
CONSTANT(MULTICAST_OF_B, 0.091, 0.09911)
/* The prologue, if the next kernel's blocks find no room beside this one's. Less of it counts where blocks finish at
 * different times. */
CONSTANT(EXPOSED_PROLOGUE, 0.51, 0.406)
CONSTANT(PARTLY_EXPOSED_PROLOGUE, 0.11, 0.09225)
/* With that room, large clusters may land on SMs that already have a block. */
CONSTANT(CROWDED_SPLIT, 0.069, 0.0555)
/* Blocks that take an SM's spare places, on average: in one wave whose successor starts early or late, or several. */
CONSTANT(STRAYS_IF_EARLY, 0.16, 0.1704)
CONSTANT(STRAYS_IF_LATE, 0.06, 0.04669)
CONSTANT(STRAYS_AFTER_WAVES, 0.43, 0.3796)
/* Then the share that memory loses, and the time lost where three blocks may meet. */
CONSTANT(STRAY_LOSS, 0.037, 0.04214)
CONSTANT(THREE_ON_AN_SM, 0.1, 0.07148)

/* The most that prefetching B saves, without and with that room. The second halves as B takes this long to read. */
CONSTANT(PREFETCH_WINDOW, 1.5, 2.155)
CONSTANT(EARLY_PREFETCH_WINDOW, 2.3, 2.235)
CONSTANT(EARLY_PREFETCH_HALVING, 5.3, 5.153)
/* With room, if the kernel before lets this one start late. */
CONSTANT(LATE_PREFETCH_WINDOW, 1.2, 1.319)
/* The latency that a prefetched K block hides, the weight of the saving where B is not the limit, and the share of its
 * time that a prefetch delays the kernel before. */
CONSTANT(PREFETCH_LATENCY, 0.11, 0.1159)
CONSTANT(PREFETCH_LEAST_WEIGHT, 0.42, 0.4357)
CONSTANT(PREFETCH_DELAY, 0.22, 0.2145)
CONSTANT(PANEL_PREFETCH_DELAY, 0.42, 0.4037)

/* One K block: in any main loop, then in each. */
CONSTANT(STEP, 0.024, 0.02169)
CONSTANT(LEAST_STEP, 0.1, 0.0966)
CONSTANT(FP8_LATENCY_PER_AREA, 0.035, 0.02777)
CONSTANT(LEAST_16_BIT_STEP, 0.083, 0.09077)
CONSTANT(BF16_PER_AREA, 0.1, 0.1018)
CONSTANT(FP8_PER_AREA, 0.14, 0.1557)
CONSTANT(WIDE_FP8_SHARE, 1, 0.8913) /* Of that, for tiles of over 128 columns, whose loop is another. */
CONSTANT(FINE_B_GRAIN, 0.026, 0.02708)
CONSTANT(ROW_SCALES_PER_AREA, 0.1, 0.09094)
CONSTANT(SHARED_ROW_SCALES_PER_AREA, 0.065, 0.07008)
/* Adding one group of fine scales: an FFMA for each sum, an FMUL too if both operands have scales by rows, and what
 * each 64 rows of A need besides. Then the share that is not hidden, with and without a second product, and a wait. */
CONSTANT(GROUP_PER_AREA, 0.061, 0.04983)
CONSTANT(GROUP_ROW_SCALES_PER_AREA, 0.14, 0.1405)
CONSTANT(GROUP, 0.0093, 0.007643)
CONSTANT(GROUP_EXPOSED, 0.41, 0.499)
CONSTANT(GROUP_EXPOSED_ALONE, 0.45, 0.5053)
CONSTANT(GROUP_WAIT, 0.1, 0.1115)
/* The loops that convert B. */
CONSTANT(FP4_PER_AREA, 0.21, 0.1805)
CONSTANT(CONVERSION_PER_WARPGROUP, 0.1, 0.09863)
CONSTANT(TWO_PASSES, 2.1, 2.172)
CONSTANT(TWO_UNPACKED_PASSES, 2.5, 2.49)
CONSTANT(FP4_RUN_SHARE, 0.8, 0.8) /* Of the time of a K block, if it is not promoted. */
CONSTANT(LEAST_FP4_STEP, 0.22, 0.205)
CONSTANT(DEQUANTIZE_PER_AREA, 0.2, 0.1978)
CONSTANT(DEQUANTIZE_LATENCY, 0.085, 0.07455)
CONSTANT(DEQUANTIZE_LATENCY_PER_AREA, 0.15, 0.1545)
CONSTANT(INT4_DECODING, 0.076, 0.08256)
CONSTANT(E2M1_DECODING, 0.11, 0.09564)
CONSTANT(E4M3_DECODING, 0.18, 0.1964)
CONSTANT(EXPOSED_DECODING, 0.73, 0.7129)
CONSTANT(SHARED_DECODING, 0.62, 0.6056) /* The share that each further block on the SM adds. */
CONSTANT(SECOND_PASS, 1.1, 1.11)
CONSTANT(INT4_FP8_PER_AREA, 0.13, 0.1423)
CONSTANT(INT4_FP8_PER_PANEL, 0.041, 0.03521)
CONSTANT(INT4_FP8_LATENCY, 0.054, 0.05485)
CONSTANT(INT4_FP8_LATENCY_PER_AREA, 0.18, 0.1666)
CONSTANT(INT4_FP8_DECODING, 0.074, 0.06503)

/* The loop's other limits. */
CONSTANT(LOAD_LATENCY, 0.85, 0.8942)
CONSTANT(STAGES_IN_USE, 1, 0.637) /* Of a ring, on average. */
CONSTANT(GATHERED_STRIP, 0.0033, 0.0033) /* For each row. */
CONSTANT(SM_INTAKE, 1.6e5, 2.334e+05)
CONSTANT(POWER_LIMITED_RATE, 2.2e9, 2.604e+09)
CONSTANT(L2_RATE, 9.7e6, 9.637e+06)
/* How much a byte loads L2: of an A that stays there, of one that does not, the factor if all blocks read the same A,
 * and what B's first read adds. */
CONSTANT(A_WEIGHT_IN_L2, 0.53, 0.5965)
CONSTANT(COLD_A_WEIGHT_IN_L2, 0.95, 1.179)
CONSTANT(ONE_A_WEIGHT, 0.34, 0.4395)
CONSTANT(FIRST_READ_WEIGHT, 1, 0.621)
/* The share of their common requests that neighbours outside clusters are spared. The last is for batch-reduced ones. */
CONSTANT(NEIGHBOURS_SHARE_OF_A, 0.43, 0.4503)
CONSTANT(NEIGHBOURS_SHARE_OF_B, 0.29, 0.3435)
CONSTANT(NEIGHBOURS_SHARE_OF_REREADS, 0.27, 0.2499)
/* For groups that may take another tile, the weight of the expected count of waves beside a last wave of any length. */
CONSTANT(PREDICTABLE_WAVES, 0.64, 0.8339)
/* Slowdowns of the whole loop: for blocks that fill an SM, and for multicast of A and of B in groups with a short last
 * tile. */
CONSTANT(FILLED_SM_SLOWDOWN, 1.02, 1.032)
CONSTANT(SHORT_TILE_LOSS, 0.046, 0.04265)
CONSTANT(SHORT_PARTNER_LOSS, 0.033, 0.03316)

/* What memory loses, for a share of the SMs that has no block, and more if the next kernel finds no room elsewhere. */
CONSTANT(IDLE_SM_LOSS, 0.12, 0.1173)
CONSTANT(IDLE_SM_LOSS_WITHOUT_ROOM, 0.075, 0.09001)
/* And for a share of the time that blocks have no tile, for a ring of very few stages, and for each stage. */
CONSTANT(UNEVEN_LOSS, 0.29, 0.29)
CONSTANT(FILLED_UNEVEN_LOSS, 0.083, 0.09656)
CONSTANT(SHORT_RING_LOSS, 4, 3.387)
CONSTANT(LOSS_PER_STAGE, 0.00077, 0.0005177)

/* Plain loads of B displace A and D, if those fit this share of L2. That costs a share of their bytes, and of B's. */
CONSTANT(KEPT_SHARE_OF_L2, 0.44, 0.4356)
CONSTANT(DISPLACED_SHARE, 0.49, 0.5525)
CONSTANT(UNSTREAMED_LOSS, 0.022, 0.0238)
/* Evict-first loads are crowded out once A and D take this share of L2. Then a share of B is read again: for each 128
 * rows of a tile, and for each further tile along M, without and with groups. */
CONSTANT(CROWDING_SHARE_OF_L2, 0.32, 0.3205)
CONSTANT(STREAMED_FETCH_MISSES, 0.06, 0.05729)
CONSTANT(STREAMED_TILE_MISSES, 0.085, 0.08518)
CONSTANT(STREAMED_GROUP_MISSES, 0.24, 0.2137)
/* With any loads, the share of B that a group's second tile reads from memory. */
CONSTANT(GROUP_REREAD_MISSES, 0.14, 0.1198)
/* Raster groups: the share of L2 that one's rows of A may take, and the weights of reading A and B again. */
CONSTANT(RASTER_SHARE_OF_L2, 0.68, 0.6499)
CONSTANT(RASTER_A_WEIGHT, 0.39, 0.4099)
CONSTANT(RASTER_B_WEIGHT, 0.3, 0.3017)

/* The results of a tile. */
CONSTANT(LAST_STORE_PER_AREA, 0.69, 0.7523)
CONSTANT(UNSTAGED_STORE_PER_AREA, 1.5, 1.568)
CONSTANT(SHARED_STORES, 0.57, 0.527) /* The share that each further block on the SM adds. */
CONSTANT(BF16_STORE_PER_AREA, 0.19, 0.2544)
CONSTANT(NARROW_STORE_PER_AREA, 0.062, 0.05731)
CONSTANT(WAITING_BF16_STORE_PER_AREA, 0.19, 0.2408)
CONSTANT(LENT_STAGE_SHARE, 0.5, 0.6282) /* Of that or of FP32's, if results borrow a stage and so need not wait. */
CONSTANT(FP32_STORE_PER_AREA, 1.9, 1.618)
CONSTANT(WAITING_FP32_STORE_PER_AREA, 1.4, 1.34)
CONSTANT(NEXT_TILE, 0.18, 0.1073)
CONSTANT(FINDING_A_TILE, 0.16, 0.2839) /* In groups. */
CONSTANT(TURNS, 0.079, 0.06665)
CONSTANT(TURNS_PER_AREA, 0.26, 0.2079)
CONSTANT(SPLIT, 0.12, 0.1027)
CONSTANT(SPLIT_PER_PART, 0.012, 0.009965)
CONSTANT(SPLIT_PER_AREA, 1.8, 1.695) /* Up to an area of 1, and beyond. */
CONSTANT(SPLIT_PER_FURTHER_AREA, 1.8, 1.721)
CONSTANT(SPLIT_IN_RUNS_SHARE, 0.8, 0.7907) /* Of those two, if the sums travel in runs. */

/* Batch-reduced products. */
CONSTANT(TWO_WARPGROUP_SLOWDOWN, 1.01, 1.008)
CONSTANT(CROWDED_CLUSTERS, 0.35, 0.3918)
/* As EXPOSED_PROLOGUE, for a product without partial sums. It prefetches nothing, so an early start gains less. */
CONSTANT(REDUCED_PROLOGUE, 0.3, 0.3499)
/* With evict-first loads, some re-reads miss L2. Rows read 128 bytes at a time also cost more as the operands grow. */
CONSTANT(STREAMED_REREAD_MISSES, 0.074, 0.06856)
CONSTANT(STREAMED_ROW_LOSS, 0.061, 0.05256)
CONSTANT(STREAMED_ROW_LOSS_BYTES, 9.8e8, 1.138e+09)
/* The kernel that adds partial sums. */
CONSTANT(SUM_LAUNCH, 0.44, 0.4602)
CONSTANT(SUM_PER_PARTIAL, 0.046, 0.04099)
CONSTANT(SUM_RATE, 2.3e6, 2.7e+06)
CONSTANT(SUM_WITHOUT_PREFETCH, 0.52, 0.6562)
CONSTANT(PARTIALS_SHARE_OF_L2, 0.18, 0.2415)
