/* The formats of KV caches. Both the C planner and the template include this file. */
#pragma once

#include "common/types.h"

/* As in dgjit/kv_store.h, which device code cannot include. */
enum {
    FORMAT_FLASHMLA,
    FORMAT_INDEXER,
    FORMAT_V32,
    FORMAT_V41,
    FORMAT_V41_FP4,
    FORMAT_V41_INTERLEAVED,
    FORMAT_V41_FP4_INTERLEAVED,
    FORMAT_COUNT
};

/* The end of a row, which RoPE rotates. */
enum { KV_TAIL_VALUES = 64 };

typedef struct {
    int row_values, coded_values; /* A row starts with the values that are quantized. Any others become BF16. */
    int code_type, block_values, scale_type;
    int slot_bytes, scale_bytes; /* The first includes the second. */
    int page_multiple; /* A page with all its scales at the end is padded to this. 0: each slot has its own. */
} kv_format;

// clang-format off
#define KV_FORMATS { \
    {512, 448, TYPE_E4M3,    64, TYPE_UE8M0, 584,  8, 576}, \
    {128, 128, TYPE_E4M3,   128, TYPE_FP32,  132,  4,   4}, \
    {576, 512, TYPE_E4M3,   128, TYPE_FP32,  656, 16,   0}, \
    {512, 512, TYPE_E4M3,    32, TYPE_UE8M0, 528, 16, 512}, \
    {512, 512, TYPE_E2M1X2,  16, TYPE_E4M3,  288, 32, 256}, \
    {512, 512, TYPE_E4M3,    32, TYPE_UE8M0, 528, 16,   0}, \
    {512, 512, TYPE_E2M1X2,  16, TYPE_E4M3,  288, 32,   0}}
// clang-format on
