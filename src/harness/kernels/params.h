/* Parameters of the harness's kernels. Both C and NVRTC read this file, so it includes nothing. */
#ifndef HARNESS_PARAMS_H
#define HARNESS_PARAMS_H

enum { HARNESS_THREADS = 256, HARNESS_RUN = 1024 /* Elements of a row that a warp takes at a time. */ };

typedef enum {
    ELEMENT_FP32,
    ELEMENT_BF16,
    ELEMENT_FP16,
    ELEMENT_E4M3,
    ELEMENT_E2M1X2,
    ELEMENT_E2M1X2_PACKED,
    ELEMENT_UE8M0,
    ELEMENT_UE8M0X4,
    ELEMENT_UINT4X2,
    ELEMENT_UINT8
} element_type;

typedef enum {
    FILL_NORMAL,          /* offset + scale * normal */
    FILL_POSITIVE_NORMAL, /* offset + scale * |normal| */
    FILL_UNIFORM,         /* offset + scale * a value in [0, 1) */
    FILL_POWER_OF_TWO,    /* 2^floor(the same) */
    FILL_POISON
} fill_kind;

typedef struct {
    int kind;
    float scale, offset;
    unsigned long long seed;
} fill_values;

typedef struct {
    void *to;
    long long shape[3], stride[3];
    int type;
    fill_values values;
} fill_params;

typedef struct {
    unsigned long long count;
    unsigned long long first_complement; /* ~offset of the first, so that all zeros is the starting state. */
} byte_differences;

typedef struct {
    const unsigned char *a, *b; /* A null `b` stands for poison. */
    long long bytes;
    byte_differences *result;
} difference_params;

/* What the kernels of a stress run share. Calls count from 1. */
typedef struct {
    unsigned progress; /* The call that is about to start. */
    unsigned mismatches, latest_wrong;
    unsigned first_call;
    int first_span;
    long long first_offset;
} stress_tally;

/* In chunks of 16 bytes. */
typedef struct {
    void *data;
    const void *expected; /* Null: not compared. */
    const void *contents; /* Null: junk. */
    long long chunks;
    int tensor;
} refill_span;

enum { REFILL_MAX_SPANS = 32, DISTURB_THREADS = 128 /* A warp for each scheduler. */ };

typedef struct {
    refill_span spans[REFILL_MAX_SPANS];
    int span_count;
    unsigned call; /* That comes next. A mismatch is the previous one's. */
    long long delay_ns;
    stress_tally *tally;
} refill_params;

typedef struct {
    void *memory;
    const stress_tally *tally;
    long long nanoseconds;
    unsigned stride, mask; /* Neighbouring threads take chunks `stride` apart, modulo `mask` + 1. */
    unsigned call;
    int shared_bytes;
} disturb_params;

/* One side of a product. Strides count elements. */
typedef struct {
    const void *data;
    const void *scale; /* Null, or one for each `k_per_scale` of K and each `rows_per_scale` rows. */
    long long row_stride, k_stride, scale_row_stride, scale_k_stride;
    int rows_per_scale, k_per_scale, type, scale_type;
    const unsigned char *zero_point; /* Null, or one for each scale. */
    long long zero_row_stride, zero_k_stride;
    const float *tensor_scale; /* May be null. */
    const int *group_index;    /* Null, or the column of the scales for each k. */
    int rounded_to;            /* Unless ELEMENT_FP32, each code times its scale is rounded to this type. */
} reference_operand;

/* Adds A B^T to the reference from row `first_sample` on. Of A's rows, every `sample_step`-th and the last count. */
typedef struct {
    reference_operand a, b;
    long long rows, k, first_sample;
} reference_piece;

typedef struct {
    const reference_piece *pieces;
    long long piece_count, n, sample_step;
    double *product;  /* [samples, N] */
    float *magnitude; /* The same sums over |a| |b|. */
} reference_params;

enum { REFERENCE_TILE = 64 };

typedef enum { SPAN_PRODUCT, SPAN_ZEROS, SPAN_ANYTHING } span_kind;

/* Consecutive rows of one matrix of D that the call must write. */
typedef struct {
    long long matrix, first_row, rows, first_sample;
    int kind;
    int bias_row;
} output_span;

typedef struct {
    double squared_error, squared_reference;
    double squared_rounding; /* The error that rounding the reference to D's type would leave. */
    double judged;           /* Elements. */
    unsigned long long wrong;
    /* The corners of the box around all wrong elements. Minima are complemented, so that they start from zero. */
    unsigned int min_complement[3], max[3];
    /* One of them. */
    long long matrix, row, column;
    double value, expected, bound;
} comparison;

typedef struct {
    const output_span *spans;
    long long span_count, n, sample_step;
    void *d;       /* A copy of D. Each element that was judged is set back to what it held before the call. */
    const void *c; /* May be null. */
    long long d_stride[2], c_stride[2]; /* Of matrices and rows. */
    long long head_left, head_mid, head_right;
    const double *product;
    const float *magnitude;
    const void *bias;         /* May be null. */
    long long bias_stride[2]; /* Of rows and columns. */
    double alpha;
    /* A sum may be off by these shares of its magnitude and of itself, whatever the activation then makes of that. */
    double magnitude_share, product_share;
    /* Rounding to D's type adds this share of the result, or among subnormal values at most `least_error`. */
    double result_share, least_error;
    comparison *result;
    int type, c_was_in_d, bias_type, activation;
} compare_params;

#endif
