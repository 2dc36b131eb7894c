/* How each part of a model stores its weights. */
#pragma once

#include "model/fields.h"

typedef enum {
    PART_ATTENTION,
    PART_DENSE_MLP,
    PART_SHARED_EXPERTS,
    PART_ROUTED_EXPERTS,
    PART_UNQUANTIZED, /* Routers, the output head and other layers that checkpoints leave in the model's own type. */
    PART_COUNT
} model_part;

typedef enum {
    WEIGHTS_BF16,
    WEIGHTS_FP8, /* E4M3 with a scale for each 128 x 128. */
    WEIGHTS_FP4, /* MXFP4. */
    WEIGHTS_FORMAT_COUNT
} weight_format;

enum { WEIGHTS_NAME_BYTES = 160 };

/* A part has several formats if its layers differ. */
typedef struct {
    bool has[WEIGHTS_FORMAT_COUNT];
    char unserved[WEIGHTS_NAME_BYTES]; /* Names a format that is none of ours, or is empty. */
} part_weights;

typedef struct {
    part_weights parts[PART_COUNT];
    bool power_of_two_scales; /* The model was trained with activation scales rounded up. */
} model_weights;

void model_weights_read(field_reader *reader, model_weights *weights);
