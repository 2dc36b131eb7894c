/* The packed format that a checkpoint's tensors become, and where their columns go in it. */
#pragma once

#include "ops/weights/source.h"

typedef struct {
    dg_weights_format format;
    int64_t lead;   /* The packed columns before the first weight: k_lead, or those that an order leaves empty. */
    bool is_ragged; /* In activation order, groups may have any size. */
} weights_packing;

dg_status weights_choose_packing(const weights_source *source, weights_packing *packing);
