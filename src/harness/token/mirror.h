/* The tensors of a per-token trial, each with a copy on the host. */
#pragma once

#include "dgjit/gate.h"
#include "dgjit/kv_store.h"
#include "dgjit/moe.h"
#include "dgjit/quantize.h"
#include "harness/workload.h"

/* For trial_options.variation. */
typedef struct {
    /* Gaps after every row and group, and before the first element, in units of the least alignment allowed. */
    int gap;
    bool flip_scales; /* Row-major for column-major, and the reverse. */
} token_variation;

typedef struct {
    const char *name;
    dg_tensor tensor; /* On the GPU. */
    size_t bytes;     /* From its first element, gaps included. */
    /* An input's values, or what an output is expected to hold. Poison at first. Null for a timed trial's floats. */
    uint8_t *host;
    uint8_t *seen; /* An output as mirror_download last found it. */
} mirror;

enum { TOKEN_MAX_TENSORS = 10 };

/* trial.state of every per-token workload. */
typedef struct {
    mirror mirrors[TOKEN_MAX_TENSORS];
    int mirror_count;
    uint64_t random;
    void *copies[TRIAL_MAX_COPIES];
    union {
        dg_moe_gate_args gate;
        dg_moe_router_args router;
        dg_kv_store_args store;
        dg_quantize_args quantize;
        dg_swiglu_quantize_args swiglu;
        dg_rms_norm_args norm;
        dg_transform_scales_args transform;
        dg_moe_load_tokens_args load;
        dg_pack_fp4_args pack;
    } args;
} token_state;

typedef struct {
    const char *name;
    int64_t dtype;
    int ndim;
    int64_t groups, rows, columns; /* The last `ndim` of these are the shape. */
    int alignment;                 /* In elements. 0: 1. */
    bool output, column_major;
} mirror_spec;

/* Null without memory. */
token_state *token_begin(op_trial *trial, dg_function function);
/* For a larger state, which starts with a token_state. */
void *token_begin_with(op_trial *trial, dg_function function, size_t state_bytes);
token_variation token_variation_of(const op_trial *trial);
/* After a failure, which gpu_finish returns, the mirror must not be read or written. */
mirror *mirror_add(op_trial *trial, mirror_spec spec);
/* Null if the trial has none of this name. */
mirror *mirror_find(const op_trial *trial, const char *name);

/* An element's offset in bytes. Indices of dimensions that the tensor lacks are ignored. */
int64_t mirror_offset(const mirror *view, int64_t group, int64_t row, int64_t column);
/* The same for a block's scale, which in UE8M0X4 is one byte of an element. */
int64_t mirror_scale_offset(const mirror *scales, int64_t group, int64_t row, int64_t block);

/* Values of FP32, BF16, FP16, UE8M0 or a byte of UE8M0X4, at `at` in `host` or `seen`. */
float read_real(const mirror *view, const uint8_t *at);
void write_real(const mirror *view, uint8_t *at, float value);
int64_t read_integer(const mirror *view, const uint8_t *at);
void write_integer(const mirror *view, uint8_t *at, int64_t value);
/* An element of `host`. */
int64_t integer_at(const mirror *view, int64_t row, int64_t column);
void set_integer(const mirror *view, int64_t row, int64_t column, int64_t value);
/* Reads a row of `host`. */
void mirror_read_row(const mirror *view, int64_t group, int64_t row, float *values);

void mirror_upload(op_trial *trial, const mirror *input);
/* Fills `seen`, and poisons `host` for the caller to write what it expects. */
void mirror_download(op_trial *trial, const mirror *output);
/* Every byte of `seen` must equal that of `host`, gaps included. */
void mirror_compare(const mirror *output, trial_verdict *verdict);

/* The same two, for each of the trial's outputs. */
void token_download_outputs(op_trial *trial);
void token_compare_outputs(const op_trial *trial, trial_verdict *verdict);

/* Both fill the whole input with normal values, on the GPU. The first uses its own type and a deviation of 1. */
void mirror_fill_normal(op_trial *trial, const mirror *input);
void mirror_fill_normal_as(op_trial *trial, const mirror *input, int dtype, float deviation);

/* The `reset` of every per-token workload. */
void token_reset(op_trial *trial);
/* Their `arguments`, where the first tensor of the struct is the one that rotates. */
const void *token_arguments(op_trial *trial, int copy);
