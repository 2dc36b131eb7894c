/* The workload of kv_store_mla and kv_store_indexer. */
#include "base/arith.h"
#include "base/error.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"
#include "ops/tensor.h"
#include "token/kv_formats.h"

#include <math.h>

static const kv_format formats[] = KV_FORMATS;
static const char *const operators[] = {"kv_store_mla", "kv_store_indexer", NULL};

static void bench_cases(text *lines) {
    static const int tokens[] = {1, 64, 4096, 32768};
    for (int i = 0; i < COUNT_OF(tokens); i++)
        for (const char *const *name = operators; *name; name++)
            text_printf(lines, "%s tokens=%d page=64\n", *name, tokens[i]);
}

static void check_cases(text *lines) {
    static const char *const cases[] = {"tokens=1 page=64", "tokens=133 page=1 type=fp32 indices=int64",
                                        "tokens=2050 page=256 type=fp16"};
    for (const char *const *name = operators; *name; name++)
        for (int i = 0; i < COUNT_OF(cases); i++)
            text_printf(lines, "%s %s\n", *name, cases[i]);
    text_printf(lines, "kv_store_mla tokens=133 page=48 format=v32 rope=1\n"
                       "kv_store_mla tokens=133 page=64 format=v41 rope=1\n"
                       "kv_store_mla tokens=2050 page=7 format=v41_fp4_interleaved\n");
}

/* Random distinct slots. A checked trial also gets both ends of the cache and negative indices, some of which would
 * be slots if they were cut to 32 bits. */
static void sample_indices(op_trial *trial, const mirror *indices, int64_t slots) {
    token_state *state = trial->state;
    const bool wide = indices->tensor.dtype == DG_INT64;
    const int64_t edges[] = {-1,
                             0,
                             slots - 1,
                             -slots,
                             wide ? -(INT64_C(1) << 38) : INT32_MIN + 1,
                             wide ? INT64_MIN : INT32_MIN,
                             wide ? 1 - (INT64_C(1) << 32) : -2};
    bool *used = gpu_alloc_host(trial->gpu, (size_t)slots);
    for (int64_t token = 0; used && token < indices->tensor.shape[0]; token++) {
        int64_t slot;
        if (!trial->options.timed && token >= 1 && token <= COUNT_OF(edges)) {
            slot = edges[token - 1];
        } else {
            do
                slot = 1 + random_below(&state->random, slots - 2);
            while (used[slot]);
            used[slot] = true;
        }
        set_integer(indices, 0, token, slot);
    }
    mirror_upload(trial, indices);
}

static dg_status add_rope(op_trial *trial, int64_t tokens) {
    token_state *state = trial->state;
    const mirror *rope =
        mirror_add(trial, (mirror_spec){"rope", DG_FP32, 2, .rows = tokens, .columns = KV_TAIL_VALUES, .alignment = 4});
    TRY(gpu_finish(trial->gpu));
    state->args.store.rope = rope->tensor;
    if (trial->options.timed) {
        mirror_fill_normal(trial, rope);
        return DG_OK;
    }
    for (int64_t i = 0; i < tokens * KV_TAIL_VALUES; i += 2) {
        const float angle = 3 * sample_normal(&state->random);
        uint8_t *pair = rope->host + mirror_offset(rope, 0, i / KV_TAIL_VALUES, i % KV_TAIL_VALUES);
        write_real(rope, pair, cosf(angle));
        write_real(rope, pair + sizeof(float), sinf(angle));
    }
    mirror_upload(trial, rope);
    return DG_OK;
}

static dg_status create(op_trial *trial) {
    const kv_store_problem *store = (const kv_store_problem *)&trial->call.problem;
    token_state *state = token_begin(trial, DG_FN_KV_STORE);
    if (!state)
        return gpu_finish(trial->gpu);
    const kv_format *format = &formats[store->format];
    const int64_t page_bytes = dg_kv_page_bytes((int32_t)store->format, (int32_t)store->page_size);
    const int64_t pages =
        max64(ceil_div(2 * store->tokens + 2, store->page_size), trial->options.timed ? store->pages : 2);
    const mirror *input = mirror_add(trial, (mirror_spec){"input", store->input_type, 2, .rows = store->tokens,
                                                          .columns = format->row_values,
                                                          .alignment = 16 / dtype_bytes(store->input_type)});
    const mirror *indices = mirror_add(trial, (mirror_spec){"indices", store->index_type, 1, .columns = store->tokens});
    const mirror *cache =
        mirror_add(trial, (mirror_spec){"cache", DG_UINT8, 2, .rows = pages, .columns = page_bytes,
                                        .alignment = (int)min64(page_bytes & -page_bytes, 16), .output = true});
    TRY(gpu_finish(trial->gpu));
    sample_indices(trial, indices, pages * store->page_size);
    fill_blocks(trial, input, 1, format->block_values, format->code_type == DG_E4M3 ? 448 : 6, false);
    state->args.store = (dg_kv_store_args){.size = sizeof(dg_kv_store_args),
                                           .input = input->tensor,
                                           .indices = indices->tensor,
                                           .cache = cache->tensor,
                                           .format = (int32_t)store->format,
                                           .page_size = (int32_t)store->page_size};
    if (store->has_rope)
        TRY(add_rope(trial, store->tokens));
    trial->bytes = (double)input->bytes + (double)store->tokens * format->slot_bytes;
    return DG_OK;
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const kv_store_problem *store = (const kv_store_problem *)&trial->call.problem;
    const mirror *input = mirror_find(trial, "input"), *indices = mirror_find(trial, "indices");
    const mirror *cache = mirror_find(trial, "cache");
    mirror_download(trial, cache);
    for (int64_t token = 0; token < store->tokens; token++) {
        const int64_t slot = integer_at(indices, 0, token);
        if (slot < 0 || slot / store->page_size >= cache->tensor.shape[0])
            continue;
        float row[576], angles[KV_TAIL_VALUES];
        mirror_read_row(input, 0, token, row);
        if (store->has_rope) {
            mirror_read_row(mirror_find(trial, "rope"), 0, token, angles);
            reference_rotate(store->input_type, angles, row + input->tensor.shape[1] - KV_TAIL_VALUES);
        }
        uint8_t *page = cache->host + mirror_offset(cache, 0, slot / store->page_size, 0);
        reference_store_row(store->format, store->page_size, row, page, slot % store->page_size);
    }
    mirror_compare(cache, verdict);
}

const workload kv_store_workload = {.operators = operators,
                                    .bench_cases = bench_cases,
                                    .check_cases = check_cases,
                                    .create = create,
                                    .arguments = token_arguments,
                                    .reset = token_reset,
                                    .verify = verify};
