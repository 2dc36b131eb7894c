// The constants of a GEMM kernel. Its planner, src/ops/gemm/pipeline_step.c, defines each in the source's prelude.
// Everything else, such as the sizes, the count of stages and the cluster's shape, is a parameter: see params.h.
#pragma once
#include "common/elements.cuh"

// The operands. Types are TYPE_ values.
extern const int A_TYPE, B_TYPE;
extern const int A_MN_MAJOR, B_MN_MAJOR; // Stride 1 runs along M, or N, and not along K. For 16-bit types only.
extern const int A_SCALE_K, B_SCALE_K;   // The K that shares a scale. 0: the main loop applies no scale to it.
extern const int A_IS_GATHERED;          // Lanes copy its rows, and not TMA.
extern const int A_BRINGS_SCALES;        // The ALoader puts them in the stages, and not the scale warp.
extern const int B_SCALE_ROWS;           // The rows of B that share one. Each row of A has its own.
extern const int B_IN_PANELS;            // See weights/panels.h. A row of B then has its scales among its bytes.
extern const int B_SCALES_IN_WORDS; // Known to lie in aligned words, which leaves out the code that gathers others.
extern const int LINEARS;           // Pairs of A and B, of which each tile names one. Mega MoE has two.
extern const int B_HAS_GAP;         // The two halves of a tile's rows of B may lie apart.
extern const int B_UP_ROW;          // Not 0: see interleaved_rows.cuh.
extern const int B_TILE_GRAIN;      // Not 0: a tile's rows of B may start at any multiple of this power of two.
extern const int HAS_GROUP_MAPS;    // Each matrix of D has tensor maps of its own for A and B.

extern const int FINDS_EARLY; // The next tile is found while this one's B is being requested, and not afterwards.

// The tile. tile.cuh explains X and Y.
extern const int TILE_M, TILE_N;
extern const int WARPGROUPS;  // Of consumers.
extern const int SWAPPED;     // B is wgmma's first operand, X, and A its second, Y.
extern const int MMA_WIDTH;   // Rows of Y in one wgmma.
extern const int WIDTH_STEP;  // A tile with few rows takes a wgmma that is narrower by a multiple of this.
extern const int LEAST_WIDTH; // Of those.
extern const int MATH_LOOP;   // How the main loop overlaps its wgmmas: a LOOP_ value.
extern const int HAS_HALVES;  // A tile with half of its columns takes about half of the time.
extern const int CAN_SPLIT;   // The blocks of a cluster may share a tile's K.
extern const int SPLIT_RUN;   // Their sums travel in runs of 1, 2 or 4 fragments.

// A stage.
extern const int STAGE_K;                  // Its depth, in elements.
extern const int A_ROW_BYTES, B_ROW_BYTES; // That depth in bytes.
extern const int SCALE_BYTES;              // The room for its scales.

// The results.
extern const int OUTPUT_TYPE;   // Of C and D.
extern const int AFFINE;        // Sums are multiplied by alpha and by scales that cover all of K, and get a bias.
extern const int HAS_C;         // C is added last.
extern const int HAS_PADDING;   // Tiles may have padding rows, to be set to zero.
extern const int HEAD_GAPS;     // D has columns that are left out.
extern const int SUBTILE_BYTES; // Of the parts in which results are staged in shared memory. 0: they are not.
extern const int MAY_LEND;      // Each warpgroup has two, and a stage has room for one of each.
extern const int STRIP_COLUMNS; // Of one TMA box of D.

// The launch.
extern const int BLOCKS_PER_SM;
extern const int CONSUMER_REGISTERS, PRODUCER_REGISTERS; // After setmaxnreg. 0: warps keep an even share.
extern const int PARAM_BYTES;                            // As the planner laid them out.
