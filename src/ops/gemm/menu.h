/* The tiles that GEMM kernels are compiled for. */
#pragma once

#include "ops/gemm/config.h"

enum { GEMM_MAX_TILES = 16 };

/* Returns how many tiles are worth trying. They depend on the row count only through ceil(log2(rows)). */
int gemm_tiles_for(const gemm_problem *gemm, gemm_tile tiles[GEMM_MAX_TILES]);
