#include "ops/gemm/describe_scales.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"

#include <inttypes.h>

typedef struct {
    const gemm_problem *gemm;
    const char *name;
    const dg_tensor *scales;
    const int64_t *shape; /* Its last two sizes. */
    int64_t rows;         /* Of the operand. */
    dg_scale_block stated;
    const scale_option *options;
} given_scales;

dg_scale_block gemm_public_block(int64_t block) {
    const int64_t rows = block_rows(block), k = block_k(block);
    return (dg_scale_block){rows == WHOLE ? DG_WHOLE : (int32_t)rows, k == WHOLE ? DG_WHOLE : (int32_t)k};
}

static bool is_stated(const given_scales *given) {
    return given->stated.rows != 0 || given->stated.k != 0;
}

/* A's scales are read first. Fine ones do not go with the 1 x 128 of a weight gradient's B. */
static bool serves_call(const given_scales *given, const scale_option *option) {
    return option->kinds >> given->gemm->kind & 1 &&
           !(option->block == SCALE_1X128 && has_fine_scales(&given->gemm->a_format));
}

static bool is_candidate(const given_scales *given, const scale_option *option) {
    const dg_scale_block block = gemm_public_block(option->block);
    return serves_call(given, option) && option->types & DTYPE_BIT(given->scales->dtype) &&
           (!is_stated(given) || (given->stated.rows == block.rows && given->stated.k == block.k));
}

/* Along K, only the GPU knows how many columns the groups' sizes need, so B's must merely match A's. */
static void shape_for(const given_scales *given, const scale_option *option, int64_t shape[2]) {
    const operand_format format = {.scale_type = given->scales->dtype, .scale_block = option->block};
    shape[0] = scale_rows_of(&format, given->rows);
    shape[1] =
        given->gemm->kind == GEMM_ALONG_K ? given->gemm->scale_blocks : scale_columns_of(&format, given->gemm->k);
}

/* Whether blocks of some power of two, which another library might serve, would give so many scales. */
static bool fits_some_block(int64_t size, int64_t count) {
    for (int64_t block = 1; block < 2 * size; block *= 2)
        if (count == ceil_div(size, block))
            return true;
    return count == size;
}

static void append_side(text *out, int32_t side, const char *whole) {
    if (side == DG_WHOLE)
        text_printf(out, "%s", whole);
    else
        text_printf(out, "%d", side);
}

__attribute__((cold)) static dg_status refuse(const given_scales *given, const char *all_rows) {
    text fitting = {0};
    for (const scale_option *option = given->options; option->types; option++) {
        if (!is_candidate(given, option))
            continue;
        int64_t shape[2];
        shape_for(given, option, shape);
        text_printf(&fitting, "%s[%" PRId64 ", %" PRId64 "] for blocks of ", fitting.length ? ", or " : "", shape[0],
                    shape[1]);
        append_side(&fitting, gemm_public_block(option->block).rows, all_rows);
        text_printf(&fitting, " x ");
        append_side(&fitting, gemm_public_block(option->block).k, "K");
    }
    if (fitting.length == 0)
        return FAIL(given->stated.rows < DG_WHOLE || given->stated.k < DG_WHOLE || !given->stated.rows ||
                            !given->stated.k
                        ? DG_INVALID
                        : DG_UNSUPPORTED,
                    "%c_block = {%d, %d}: this call takes no %s scales in such blocks", given->name[0],
                    given->stated.rows, given->stated.k, dtype_name(given->scales->dtype));
    error_set("%s.shape ends with [%" PRId64 ", %" PRId64 "]: must be %s", given->name, given->shape[0],
              given->shape[1], text_string(&fitting));
    text_free(&fitting);
    const bool is_well_formed = !is_stated(given) && fits_some_block(given->rows, given->shape[0]) &&
                                (given->gemm->kind == GEMM_ALONG_K ? given->shape[1] == given->gemm->scale_blocks
                                                                   : fits_some_block(given->gemm->k, given->shape[1]));
    return is_well_formed ? DG_UNSUPPORTED : DG_INVALID;
}

scale_strides gemm_scale_strides(const dg_tensor *scales, bool batched) {
    return (scale_strides){tensor_stride(scales, batched, 0), tensor_stride(scales, batched + 1, 0),
                           batched ? tensor_stride(scales, 0, 0) : 0};
}

dg_status gemm_read_scales(gemm_problem *gemm, int slot, const char *name, const dg_tensor *scales,
                           dg_scale_block stated, bool batched) {
    const bool is_a = slot == GEMM_A_SCALE;
    const gemm_format *pair = gemm_finest_format(gemm_format_of(gemm));
    operand_format *format = is_a ? &gemm->a_format : &gemm->b_format;
    const given_scales given = {gemm,
                                name,
                                scales,
                                scales->shape + batched,
                                is_a ? gemm->m : gemm->n,
                                stated,
                                is_a ? pair->a_scales : pair->b_scales};
    uint32_t types = 0;
    for (const scale_option *option = given.options; option->types; option++)
        types |= serves_call(&given, option) ? option->types : 0;
    if (types == 0 && tensor_present(scales))
        return FAIL(DG_INVALID, "%s is given (%s): must be left out, as %s has no scales", name,
                    dtype_name(scales->dtype), dtype_name(format->type));
    if (types == 0 && is_stated(&given))
        return FAIL(DG_INVALID, "%c_block = {%d, %d}: must be zeros, as %s has no scales", name[0], stated.rows,
                    stated.k, dtype_name(format->type));
    if (types == 0)
        return DG_OK;

    TRY(tensor_expect(name, scales, types, batched + 2));
    /* In a call of one row, such a scale is also a 1 x 128 block. So it is one for any M, with a row stride of 0,
     * and a row's bits do not depend on M. */
    const bool repeats_block = is_a && !is_stated(&given) && scales->dtype == DG_FP32 && gemm->kind != GEMM_ALONG_K &&
                               given.shape[0] == 1 && gemm->k <= block_k(SCALE_1X128);
    for (const scale_option *option = given.options; option->types; option++) {
        int64_t shape[2];
        shape_for(&given, option, shape);
        if (repeats_block && block_k(option->block) >= block_k(SCALE_1X128))
            shape[0] = 1;
        if (!is_candidate(&given, option) || shape[0] != given.shape[0] || shape[1] != given.shape[1])
            continue;
        format->scale_type = scales->dtype;
        format->scale_block = option->block;
        *(is_a ? &gemm->a_scale : &gemm->b_scale) = gemm_scale_strides(scales, batched);
        return DG_OK;
    }
    return refuse(&given, is_a ? "M" : "N");
}
