/* What tests can vary in a GEMM trial beyond the call's text. */
#pragma once

#include "harness/workload.h"

typedef enum {
    C_USUAL, /* An FP32 D is added to in place; a 16-bit one has a separate C. */
    C_SEPARATE,
    C_IS_D
} c_placement;

typedef enum {
    VALUES_NORMAL,
    VALUES_POSITIVE,  /* No error cancels. */
    VALUES_WITH_ZEROS /* A row and a block of zeros, and scales of 0. */
} gemm_values;

/* For trial_options.variation. All zeros is what check and bench use. */
typedef struct {
    bool strided;        /* Gaps follow every row and matrix, and addresses are only as aligned as they must be. */
    bool flip_a_scale;   /* Row-major. */
    bool flip_b_scale;   /* Column-major where it is usually row-major, and the reverse. */
    bool finite_padding; /* Padding rows and their scales hold numbers, not poison. */
    bool no_expected_m;
    bool zero_all_padding; /* For groups by ids. */
    c_placement c;
    bool shared_bias; /* One row serves all batches or groups. */
    /* The types in which scales that the call has as UE8M0 or UE8M0X4 are stored. 0: that one. */
    int b_scale_type, a_scale_type;
    int b_scale_spread; /* Binades between the least and the largest such scale of B. 0: a few. */
    gemm_values values;
} gemm_variation;

/* Both give a grouped trial new groups, in the same tensors, with new values in A. A size counts rows, or K. */
void gemm_set_group_sizes(op_trial *trial, const int32_t *sizes);
/* The layout may break the rules. Where the result is then undefined, only writes outside D's rows are wrong. */
void gemm_set_layout(op_trial *trial, const int32_t *layout);

/* The memory under a tensor, with its gaps. `slot` is GEMM_A, GEMM_D or another of their kind. */
memory_range gemm_buffer_of(const op_trial *trial, int slot);
