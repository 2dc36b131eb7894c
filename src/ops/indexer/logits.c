/* mqa_logits and paged_mqa_logits: their fields, rules and arguments. */
#include "ops/indexer/logits.h"

#include "base/arith.h"
#include "base/error.h"
#include "dgjit/indexer.h"

#include <inttypes.h>

typedef logits_problem problem;

enum { MAX_NEXT_N = 8, ROW_OVERHEAD_KEYS = 256 };
/* The kernel counts its work in 32 bits. */
#define MAX_ROWS_TIMES_KEYS (INT64_C(1) << 37)

static const char *const ragged_names[] = {"q", "k", "weights", "logits", "ends", "k_scale", "starts", NULL};
static const char *const paged_names[] = {"q", "cache", "weights", "logits", "lengths", "block_table", NULL};

#define HEADS_FIELD                                                                                                    \
    { FIELD_AT("heads", heads, "heads of a query"), .required = true, .min = 1, .max = LOGITS_MAX_HEADS }
#define OUT_FIELD                                                                                                      \
    { FIELD_AT("out", output_type, "type of the logits"), CHOICE_OF(float_type_choices, DG_FP32) }
#define CLEAN_FIELD                                                                                                    \
    { FIELD_AT("clean", clean, "write -inf outside the ranges"), .kind = FIELD_FLAG }

static const op_field ragged_fields[] = {
    {FIELD_AT("q", tokens, "queries"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("kv", keys, "keys"), .required = true, .varies = true, .max = TENSOR_MAX_EXTENT},
    HEADS_FIELD,
    {FIELD_AT("dim", dim, "values in a head: 32, 64 or 128"), .required = true, .min = 32, .max = 128},
    OUT_FIELD,
    CLEAN_FIELD,
    {FIELD_AT("max_seqlen", max_seqlen, "if not 0, the width of rows that start at their first key"), .varies = true,
     .max = TENSOR_MAX_EXTENT},
    {0}};

static const op_field paged_fields[] = {
    {FIELD_AT("batch", batch, "sequences"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("next_n", tokens, "queries of a sequence"), .required = true, .min = 1, .max = MAX_NEXT_N},
    {FIELD_AT("context", columns, "the longest context"), .required = true, .varies = true, .max = TENSOR_MAX_EXTENT},
    HEADS_FIELD,
    {FIELD_AT("dim", dim, "values in a head"), .required = true, .min = PAGED_DIM, .max = PAGED_DIM},
    {FIELD_AT("page", page_size, "slots in a page, a multiple of 16"), .fallback = 64, .min = 1, .max = MAX_PAGE_KEYS},
    OUT_FIELD,
    CLEAN_FIELD,
    {0}};

static void derive_common(problem *logits) {
    logits->q_head_stride = logits->dim;
    logits->q_token_stride = logits->heads * logits->dim;
    logits->weights_stride = logits->heads;
    logits->logits_stride = logits->columns;
}

static void derive_ragged(op_problem *any) {
    problem *logits = (problem *)any;
    logits->batch = 1;
    logits->columns = logits->max_seqlen ? logits->max_seqlen : logits->keys;
    derive_common(logits);
    logits->q_batch_stride = logits->key_stride = logits->dim;
    logits->starts_stride = logits->ends_stride = 1;
}

static void derive_paged(op_problem *any) {
    problem *logits = (problem *)any;
    derive_common(logits);
    logits->q_batch_stride = logits->tokens * logits->q_token_stride;
    logits->keys = logits->columns;
    logits->table_stride = ceil_div(logits->columns, max64(logits->page_size, 1));
    logits->pages = min64(logits->batch * logits->table_stride, TENSOR_MAX_EXTENT);
    logits->key_stride = PAGED_SLOT_BYTES * logits->page_size;
    logits->ends_stride = logits->tokens;
    logits->ends_token_stride = 1;
}

static dg_status expect_page_size(const char *name, int64_t slots) {
    if (slots < 1 || slots > MAX_PAGE_KEYS || slots % PAGE_MULTIPLE != 0)
        return FAIL(size_refusal(slots), "%s = %" PRId64 ": must be a multiple of 16, from 16 to 2^20", name, slots);
    return DG_OK;
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *logits = (const problem *)any;
    const int64_t rows = logits->batch * logits->tokens, width = max64(logits->keys, logits->columns);
    if (logits->dim != 32 && logits->dim != 64 && logits->dim != 128)
        return FAIL(DG_UNSUPPORTED, "dim = %" PRId64 ": must be 32, 64 or 128", logits->dim);
    if (logits->page_size != 0)
        TRY(expect_page_size("page", logits->page_size));
    if (rows > MAX_ROWS_TIMES_KEYS / (width + ROW_OVERHEAD_KEYS))
        return FAIL(DG_UNSUPPORTED, "%" PRId64 " rows of %" PRId64 " keys: rows x (keys + 256) may be at most 2^37",
                    rows, width);
    return expect_hopper(device);
}

const op_definition mqa_logits_op = {.name = "mqa_logits",
                                     .summary = "Indexer logits of queries against ranges of keys, for prefill",
                                     .fields = ragged_fields,
                                     .config_names = logits_config_names,
                                     .derive = derive_ragged,
                                     .check = check,
                                     .candidates = logits_candidates,
                                     .plan = logits_plan};

const op_definition paged_mqa_logits_op = {.name = "paged_mqa_logits",
                                           .summary = "Indexer logits of queries against a paged cache, for decoding",
                                           .fields = paged_fields,
                                           .config_names = logits_config_names,
                                           .derive = derive_paged,
                                           .check = check,
                                           .candidates = logits_candidates,
                                           .plan = logits_plan};

/* The part of the problem that q, weights and logits give. q has a batch dimension if `ndim` is 4. */
static dg_status describe_rows(const dg_tensor *q, int ndim, const dg_tensor *weights, const dg_tensor *output,
                               uint32_t flags, problem *logits) {
    TRY(tensor_expect("q", q, DTYPE_BIT(DG_E4M3), ndim));
    TRY(tensor_expect_strides("q", q, ndim - 1, 16));
    const int64_t batch = ndim == 4 ? q->shape[0] : 1, tokens = q->shape[ndim - 3], heads = q->shape[ndim - 2];
    const char *const rows_meaning = ndim == 4 ? "batch x next_n, from q" : "T, from q";
    TRY(tensor_expect_rows("weights", weights, DTYPE_BIT(DG_FP32), batch * tokens, rows_meaning));
    TRY(tensor_expect_extent("weights", weights, 1, heads, "heads, from q"));
    TRY(tensor_expect_rows("logits", output, FLOAT_TYPES, batch * tokens, rows_meaning));
    TRY(tensor_expect_no_overlap("logits", output));
    *logits = (problem){.batch = batch,
                        .tokens = tokens,
                        .heads = heads,
                        .dim = q->shape[ndim - 1],
                        .output_type = output->dtype,
                        .clean = (flags & DG_LOGITS_CLEAN) != 0,
                        .columns = output->shape[1],
                        .q_batch_stride = ndim == 4 ? tensor_stride(q, 0, 16) : 16,
                        .q_token_stride = tensor_stride(q, ndim - 3, 16),
                        .q_head_stride = tensor_stride(q, ndim - 2, 16),
                        .weights_stride = tensor_stride(weights, 0, 0),
                        .logits_stride = tensor_stride(output, 0, 0)};
    return DG_OK;
}

static dg_status describe_ragged(const void *any_args, bool check_addresses, op_call *call) {
    const dg_mqa_logits_args *args = any_args;
    problem *logits = (problem *)&call->problem;
    TRY(expect_known_options(args->flags, DG_LOGITS_CLEAN | DG_LOGITS_FROM_START, 0));
    TRY(describe_rows(&args->q, 3, &args->weights, &args->logits, args->flags, logits));
    TRY(tensor_expect("k", &args->k, DTYPE_BIT(DG_E4M3), 2));
    TRY(tensor_expect_extent("k", &args->k, 1, logits->dim, "dim, from q"));
    TRY(tensor_expect_strides("k", &args->k, 1, 16));
    logits->keys = args->k.shape[0];
    TRY(tensor_expect("k_scale", &args->k_scale, DTYPE_BIT(DG_FP32), 1));
    TRY(tensor_expect_extent("k_scale", &args->k_scale, 0, logits->keys, "L, from k"));
    TRY(tensor_expect_strides("k_scale", &args->k_scale, 0, 1));
    TRY(expect_row_bounds("starts", &args->starts, logits->tokens, "T, from q"));
    TRY(expect_row_bounds("ends", &args->ends, logits->tokens, "T, from q"));
    if (args->flags & DG_LOGITS_FROM_START)
        logits->max_seqlen = logits->columns;
    else
        TRY(tensor_expect_extent("logits", &args->logits, 1, logits->keys, "L, from k"));

    call->op = &mqa_logits_op;
    logits->key_stride = tensor_stride(&args->k, 0, 16);
    logits->starts_stride = tensor_stride(&args->starts, 0, 0);
    logits->ends_stride = tensor_stride(&args->ends, 0, 0);
    check_addresses &= logits->tokens > 0;
    if (check_addresses) {
        TRY(tensor_expect_address("q", &args->q, 16));
        TRY(tensor_expect_address("k", &args->k, 16));
        TRY(tensor_expect_address("k_scale", &args->k_scale, 16));
    }
    const dg_tensor *const tensors[] = {&args->q,    &args->k,       &args->weights, &args->logits,
                                        &args->ends, &args->k_scale, &args->starts};
    return take_addresses(ragged_names, tensors, check_addresses, call);
}

static dg_status describe_lengths(const dg_tensor *lengths, problem *logits) {
    const bool for_each_token = lengths->ndim != 1;
    TRY(tensor_expect("lengths", lengths, DTYPE_BIT(DG_INT32), for_each_token ? 2 : 1));
    TRY(tensor_expect_extent("lengths", lengths, 0, logits->batch, "batch, from q"));
    if (for_each_token)
        TRY(tensor_expect_extent("lengths", lengths, 1, logits->tokens, "next_n, from q"));
    logits->ends_stride = tensor_stride(lengths, 0, 0);
    logits->ends_token_stride = for_each_token ? tensor_stride(lengths, 1, 0) : 0;
    logits->length_step = !for_each_token;
    return DG_OK;
}

static dg_status describe_paged(const void *any_args, bool check_addresses, op_call *call) {
    const dg_paged_mqa_logits_args *args = any_args;
    problem *logits = (problem *)&call->problem;
    TRY(expect_known_options(args->flags, DG_LOGITS_CLEAN, args->reserved));
    TRY(expect_page_size("page_size", args->page_size));
    TRY(describe_rows(&args->q, 4, &args->weights, &args->logits, args->flags, logits));
    TRY(tensor_expect("cache", &args->cache, DTYPE_BIT(DG_UINT8), 2));
    TRY(tensor_expect_extent("cache", &args->cache, 1, (int64_t)PAGED_SLOT_BYTES * args->page_size, "132 x page_size"));
    TRY(tensor_expect_strides("cache", &args->cache, 1, 16));
    TRY(describe_lengths(&args->lengths, logits));
    TRY(tensor_expect_rows("block_table", &args->block_table, DTYPE_BIT(DG_INT32), logits->batch, "batch, from q"));

    call->op = &paged_mqa_logits_op;
    logits->page_size = args->page_size;
    logits->pages = args->cache.shape[0];
    logits->keys = min64(logits->columns, args->block_table.shape[1] * args->page_size);
    logits->key_stride = tensor_stride(&args->cache, 0, 16);
    logits->table_stride = tensor_stride(&args->block_table, 0, 0);
    check_addresses &= logits->batch > 0;
    if (check_addresses) {
        TRY(tensor_expect_address("q", &args->q, 16));
        TRY(tensor_expect_address("cache", &args->cache, 16));
    }
    const dg_tensor *const tensors[] = {&args->q,      &args->cache,   &args->weights,
                                        &args->logits, &args->lengths, &args->block_table};
    return take_addresses(paged_names, tensors, check_addresses, call);
}

const op_function mqa_logits_function = {DG_FN_MQA_LOGITS, "dg_mqa_logits", sizeof(dg_mqa_logits_args), ragged_names,
                                         describe_ragged};
const op_function paged_mqa_logits_function = {DG_FN_PAGED_MQA_LOGITS, "dg_paged_mqa_logits",
                                               sizeof(dg_paged_mqa_logits_args), paged_names, describe_paged};
