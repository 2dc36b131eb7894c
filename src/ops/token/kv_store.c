/* kv_store_mla and kv_store_indexer: one template for all page formats. */
#include "dgjit/kv_store.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "ops/token/common.h"
#include "token/kv_formats.h"

#include <inttypes.h>

_Static_assert((int)FORMAT_FLASHMLA == DG_KV_FLASHMLA && (int)FORMAT_INDEXER == DG_KV_INDEXER &&
                   (int)FORMAT_V32 == DG_KV_V32 && (int)FORMAT_V41 == DG_KV_V41 &&
                   (int)FORMAT_V41_FP4 == DG_KV_V41_FP4 && (int)FORMAT_V41_INTERLEAVED == DG_KV_V41_INTERLEAVED &&
                   (int)FORMAT_V41_FP4_INTERLEAVED == DG_KV_V41_FP4_INTERLEAVED,
               "the template numbers formats as the API does");

typedef kv_store_problem problem;

enum { MAX_PAGE_SIZE = 1 << 20, DERIVED_SLOTS = 1 << 20, FEW_TOKENS = 512, SOME_TOKENS = 8192 };
enum { SLOT_BITS = 31 /* No tensor spans more slots. */, ROW_ALIGNMENT = 16 };
enum { SLOT_INPUT, SLOT_INDICES, SLOT_CACHE, SLOT_ROPE, SLOT_TAIL };
static const char *const address_names[] = {"input", "indices", "cache", "rope", "tail", NULL};

static const kv_format formats[FORMAT_COUNT] = KV_FORMATS;

static const field_choice mla_formats[] = {{"flashmla", DG_KV_FLASHMLA},
                                           {"v32", DG_KV_V32},
                                           {"v41", DG_KV_V41},
                                           {"v41_fp4", DG_KV_V41_FP4},
                                           {"v41_interleaved", DG_KV_V41_INTERLEAVED},
                                           {"v41_fp4_interleaved", DG_KV_V41_FP4_INTERLEAVED},
                                           {0}};

// clang-format off
#define STORE_FIELDS \
    TOKENS_FIELD("rows to store"), \
    {FIELD_AT("page", page_size, "slots in a page"), .required = true, .min = 1, .max = MAX_PAGE_SIZE}, \
    {FIELD_AT("type", input_type, "type of the input"), CHOICE_OF(float_type_choices, DG_BF16)}, \
    {FIELD_AT("indices", index_type, "type of the indices"), CHOICE_OF(index_type_choices, DG_INT32)}, \
    {FIELD_AT("rope", has_rope, "rotate the last 64 values"), .kind = FIELD_FLAG}
// clang-format on

static const op_field indexer_fields[] = {STORE_FIELDS, {0}};
static const op_field mla_fields[] = {
    STORE_FIELDS, {FIELD_AT("format", format, "the cache's format"), CHOICE_OF(mla_formats, DG_KV_FLASHMLA)}, {0}};

static bool format_known(int64_t format) {
    return format >= 0 && format < FORMAT_COUNT;
}

static bool page_size_valid(int64_t page_size) {
    return page_size >= 1 && page_size <= MAX_PAGE_SIZE;
}

int64_t dg_kv_page_bytes(int32_t format, int32_t page_size) {
    if (!format_known(format) || !page_size_valid(page_size))
        return 0;
    return round_up((int64_t)formats[format].slot_bytes * page_size, max64(formats[format].page_multiple, 1));
}

/* The alignment that a page must have: 16 bytes, or less for those of the indexer's that would not keep it. */
static int cache_alignment(int64_t format, int64_t page_size) {
    return format == DG_KV_INDEXER ? (int)common_power_of_two(4 * page_size, 16) : 16;
}

/* The values of a row that its threads share out evenly. Any others are its tail. */
static int shared_values(int64_t format) {
    return formats[format].row_values - (format == DG_KV_V32 ? KV_TAIL_VALUES : 0);
}

static void derive_mla(op_problem *any) {
    problem *store = (problem *)any;
    store->pages = DERIVED_SLOTS / max64(store->page_size, 1);
    store->input_stride = store->tail_stride =
        (int64_t)formats[store->format].row_values * dtype_bytes(store->input_type);
    store->rope_stride = store->has_rope * KV_TAIL_VALUES * dtype_bytes(DG_FP32);
    store->index_stride = dtype_bytes(store->index_type);
    store->page_stride = dg_kv_page_bytes((int32_t)store->format, (int32_t)store->page_size);
}

static void derive_indexer(op_problem *any) {
    ((problem *)any)->format = DG_KV_INDEXER;
    derive_mla(any);
}

static dg_status check(const op_problem *any, const device_info *device) {
    (void)any;
    return expect_capability(device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const problem *store = (const problem *)any;
    (void)device;
    /* Few tokens are bound by latency, so they get small CTAs, which reach more SMs, and few values for each thread: a
     * block of values that fills a warp takes one reduction. */
    if (store->tokens <= FEW_TOKENS)
        offer_launch(sink, 128, store->format == DG_KV_INDEXER ? 4 : 8);
    else
        offer_launch(sink, store->format == DG_KV_INDEXER && store->tokens <= SOME_TOKENS ? 128 : 256, 8);
}

static const op_definition *operator_for(int64_t format) {
    return format == DG_KV_INDEXER ? &kv_store_indexer_op : &kv_store_mla_op;
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *store = (const problem *)any;
    (void)device;
    if (store->tokens == 0)
        return;
    const int values = config->values[CONFIG_VALUES];
    plan_step *step = add_token_step(plan, operator_for(store->format)->name, "token/kv_store.cuh", config,
                                     store->tokens * shared_values(store->format) / values);
    step_add_constant(step, "FORMAT", store->format);
    step_add_constant(step, "INPUT_TYPE", store->input_type);
    step_add_constant(step, "INDEX_BYTES", dtype_bytes(store->index_type));
    step_add_constant(step, "CACHE_ALIGNMENT", cache_alignment(store->format, store->page_size));
    step_add_constant(step, "VALUES", values);
    step_add_constant(step, "HAS_ROPE", store->has_rope);
    const int64_t power = power_of_two_from(store->page_size);
    step_add_constant(step, "PAGE_IS_POWER_OF_TWO", power == store->page_size);

    const int page_shift = __builtin_ctzll((uint64_t)power) + (power == store->page_size ? 0 : SLOT_BITS);
    const kv_store_params params = {.input_stride = store->input_stride,
                                    .tail_stride = store->tail_stride,
                                    .rope_stride = store->rope_stride,
                                    .index_stride = store->index_stride,
                                    .page_stride = store->page_stride,
                                    .slots = (uint64_t)(store->pages * store->page_size),
                                    .tokens = (unsigned)store->tokens,
                                    .page_size = (unsigned)store->page_size,
                                    .page_inverse = (unsigned)ceil_div(INT64_C(1) << page_shift, store->page_size),
                                    .page_shift = (unsigned)page_shift};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(kv_store_params, input), SLOT_INPUT, 0);
    step_bind_address(step, offsetof(kv_store_params, indices), SLOT_INDICES, 0);
    step_bind_address(step, offsetof(kv_store_params, faults), SLOT_FAULT_BOARD, 0);
    if (store->has_rope)
        step_bind_address(step, offsetof(kv_store_params, rope), SLOT_ROPE, 0);
    if (store->has_tail)
        step_bind_address(step, offsetof(kv_store_params, tail), SLOT_TAIL, 0);
    else if (store->format == DG_KV_V32)
        step_bind_address(step, offsetof(kv_store_params, tail), SLOT_INPUT,
                          (uint64_t)shared_values(store->format) * (uint64_t)dtype_bytes(store->input_type));
    /* An empty cache may have any address. The kernel still runs, to report indices that are not negative. */
    if (store->pages > 0)
        step_bind_address(step, offsetof(kv_store_params, cache), SLOT_CACHE, 0);
}

const op_definition kv_store_mla_op = {.name = "kv_store_mla",
                                       .summary = "Quantizes rows into a paged FlashMLA cache",
                                       .fields = mla_fields,
                                       .config_names = token_config_names,
                                       .derive = derive_mla,
                                       .check = check,
                                       .candidates = candidates,
                                       .plan = make_plan};

const op_definition kv_store_indexer_op = {.name = "kv_store_indexer",
                                           .summary = "Quantizes rows of 128 into a paged indexer cache",
                                           .fields = indexer_fields,
                                           .config_names = token_config_names,
                                           .derive = derive_indexer,
                                           .check = check,
                                           .candidates = candidates,
                                           .plan = make_plan};

static dg_status expect_input(const char *name, const dg_tensor *input, uint32_t dtypes, int64_t tokens,
                              int64_t columns, const char *columns_meaning) {
    TRY(tensor_expect(name, input, dtypes, 2));
    TRY(tensor_expect_extent(name, input, 0, tokens, "T, from input"));
    TRY(tensor_expect_extent(name, input, 1, columns, columns_meaning));
    return tensor_expect_strides(name, input, 1, ROW_ALIGNMENT);
}

/* In most formats the slots are no rows of the view with four dimensions, which serves only to span the page. */
static dg_status expect_cache(const dg_kv_store_args *args) {
    const int64_t slot_bytes = formats[args->format].slot_bytes, filled_bytes = slot_bytes * args->page_size;
    dg_tensor pages = args->cache;
    TRY(tensor_expect("cache", &pages, DTYPE_BIT(DG_UINT8), pages.ndim == 4 ? 4 : 2));
    if (pages.ndim == 4) {
        TRY(tensor_expect_extent("cache", &pages, 1, args->page_size, "page_size"));
        TRY(tensor_expect_extent("cache", &pages, 2, 1, "one head"));
        TRY(tensor_expect_extent("cache", &pages, 3, slot_bytes, "the bytes of a slot of this format"));
        TRY(tensor_expect_strides("cache", &pages, 3, 1));
        if (tensor_stride(&pages, 1, slot_bytes) != slot_bytes)
            return FAIL(DG_UNSUPPORTED, "cache.stride[1] = %" PRId64 ": must be %" PRId64 ", as a page has no gaps",
                        pages.stride[1], slot_bytes);
        pages = (dg_tensor){pages.data, DG_UINT8, 2, {pages.shape[0], filled_bytes}, {pages.stride[0], 1}};
    } else if (pages.shape[1] != filled_bytes) {
        TRY(tensor_expect_extent("cache", &pages, 1, dg_kv_page_bytes(args->format, args->page_size),
                                 "the bytes of a page of this format and page_size"));
    }
    TRY(tensor_expect_strides("cache", &pages, 1, cache_alignment(args->format, args->page_size)));
    return tensor_expect_no_overlap("cache", &pages);
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_kv_store_args *args = any_args;
    TRY(expect_known_options(args->flags, 0, 0));
    if (!format_known(args->format))
        return FAIL(DG_INVALID, "format = %d: must be a DG_KV_ value", args->format);
    if (!page_size_valid(args->page_size))
        return FAIL(size_refusal(args->page_size), "page_size = %d: must be from 1 to 2^20", args->page_size);
    const bool has_rope = tensor_present(&args->rope), has_tail = tensor_present(&args->tail);
    if (has_tail && args->format != DG_KV_V32)
        return FAIL(DG_UNSUPPORTED, "tail is given: only DG_KV_V32 takes its rows in two parts");
    const int64_t tokens = args->input.shape[0];
    TRY(expect_input("input", &args->input, FLOAT_TYPES, tokens,
                     has_tail ? shared_values(args->format) : formats[args->format].row_values,
                     has_tail ? "the format's row, less the tail" : "the format's row"));
    if (has_tail)
        TRY(expect_input("tail", &args->tail, DTYPE_BIT(args->input.dtype), tokens, KV_TAIL_VALUES, "a row's tail"));
    if (has_rope)
        TRY(expect_input("rope", &args->rope, DTYPE_BIT(DG_FP32), tokens, KV_TAIL_VALUES, "32 cosines and sines"));
    TRY(tensor_expect("indices", &args->indices, INDEX_TYPES, 1));
    TRY(tensor_expect_extent("indices", &args->indices, 0, tokens, "T, from input"));
    TRY(expect_cache(args));

    call->op = operator_for(args->format);
    *(problem *)&call->problem = (problem){.tokens = tokens,
                                           .page_size = args->page_size,
                                           .input_type = args->input.dtype,
                                           .index_type = args->indices.dtype,
                                           .format = args->format,
                                           .has_rope = has_rope,
                                           .has_tail = has_tail,
                                           .pages = args->cache.shape[0],
                                           .input_stride = tensor_stride_bytes(&args->input, 0),
                                           .tail_stride = tensor_stride_bytes(has_tail ? &args->tail : &args->input, 0),
                                           .rope_stride = has_rope ? tensor_stride_bytes(&args->rope, 0) : 0,
                                           .index_stride = tensor_stride_bytes(&args->indices, 0),
                                           .page_stride = tensor_stride_bytes(&args->cache, 0)};
    check_addresses &= tokens > 0;
    if (check_addresses) {
        TRY(tensor_expect_address("input", &args->input, ROW_ALIGNMENT));
        TRY(tensor_expect_address("cache", &args->cache, cache_alignment(args->format, args->page_size)));
        if (has_rope)
            TRY(tensor_expect_address("rope", &args->rope, ROW_ALIGNMENT));
        if (has_tail)
            TRY(tensor_expect_address("tail", &args->tail, ROW_ALIGNMENT));
    }
    const dg_tensor *const tensors[] = {&args->input, &args->indices, &args->cache, &args->rope, &args->tail};
    return take_addresses(address_names, tensors, check_addresses, call);
}

const op_function kv_store_function = {DG_FN_KV_STORE, "dg_kv_store", sizeof(dg_kv_store_args),
                                       address_names,  describe,      SIZE_THROUGH(dg_kv_store_args, page_size)};
