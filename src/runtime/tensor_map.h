/* Encodes TMA tensor maps, for plans and for dg_tensor_map_encode. */
#pragma once

#include "runtime/context.h"

enum { TENSOR_MAP_ALIGNMENT = 16 }; /* In bytes: of the address, the strides and a box's rows. */

/* `map` is 128-byte aligned. */
dg_status tensor_map_encode(const gpu_state *gpu, const tensor_map_layout *layout, void *address, CUtensorMap *map);
