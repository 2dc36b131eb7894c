#include "gemm.h"

#include "ops/gemm/activations.h"

#include <stdlib.h>
#include <string.h>

/* The sizes of block scales: FP32 for each 128 of K, and MX formats' for each 32. */
enum { FP8_BLOCK = 128, MX_BLOCK = 32 };
/* In dg_scale_block.k, until the tensors are read: the word "blocks". */
enum { SOME_BLOCKS = INT32_MIN };

static const dg_scale_block each_row = {1, DG_WHOLE}, whole_matrix = {DG_WHOLE, DG_WHOLE};

/* Reads a positive size that `last` follows, and moves past both. Gives 0 for anything else. */
static int32_t take_size(const char **rest, char last) {
    char *end;
    const long size = strtol(*rest, &end, 10);
    if (**rest < '1' || **rest > '9' || *end != last || size > INT32_MAX)
        return 0;
    *rest = end + 1;
    return (int32_t)size;
}

bool gemm_read_block(const call_site *site, const char *name, const char *word, void *value) {
    const char *row_word = name[0] == 'a' ? "token" : "channel", *rest = word;
    dg_scale_block *block = value;
    if (strcmp(word, "blocks") == 0)
        block->k = SOME_BLOCKS;
    else if (strcmp(word, row_word) == 0)
        *block = each_row;
    else if (strcmp(word, "tensor") == 0)
        *block = whole_matrix;
    else if ((block->rows = take_size(&rest, 'x')))
        block->k = take_size(&rest, '\0');
    return block->k != 0 ||
           REFUSE("%s: %s = '%s': must be '%s', 'tensor', 'blocks', or rows and columns such as '1x128'",
                  site->function, name, word, row_word);
}

bool gemm_read_activation(const call_site *site, const char *name, const char *word, void *activation) {
    for (const field_choice *choice = gemm_activations; choice->name; choice++)
        if (strcmp(word, choice->name) == 0) {
            *(int32_t *)activation = (int32_t)choice->value;
            return true;
        }
    PyObject *words = PyUnicode_FromFormat("'%s'", gemm_activations->name);
    for (const field_choice *choice = gemm_activations + 1; words && choice->name; choice++) {
        PyObject *before = words;
        words = PyUnicode_FromFormat("%U or '%s'", before, choice->name);
        Py_DECREF(before);
    }
    if (words)
        raise_status(DG_INVALID, "%s: %s = '%s': must be %U", site->function, name, word, words);
    Py_XDECREF(words);
    return false;
}

typedef struct {
    char letter;
    const dg_tensor *values;
    dg_tensor *scales;
    dg_scale_block *block;
    const dg_tensor *a_scales; /* For B: A's scales, already completed. */
} operand;

/* Which blocks along K the types and shapes point to. The library then holds the scales to exactly those. */
static dg_scale_block likely_block(const operand *of) {
    const int row_dim = of->values->ndim - 2;
    const int64_t *shape = of->values->shape + row_dim, *scales = of->scales->shape + row_dim;
    if (of->values->dtype != DG_E4M3 || of->scales->dtype != DG_FP32)
        return (dg_scale_block){1, MX_BLOCK};
    const bool fits_rows = shape[0] > 1 && scales[0] == shape[0] && scales[1] == ceil_div(shape[1], FP8_BLOCK);
    return (dg_scale_block){of->letter == 'a' || fits_rows ? 1 : FP8_BLOCK, FP8_BLOCK};
}

/* Makes the scales [G, rows, 1] or [rows, 1], and says that they span K unless the caller has. */
static void set_column(const operand *of, int64_t group_stride, bool for_each_row, int64_t row_stride) {
    const int row_dim = of->values->ndim - 2;
    dg_tensor *scales = of->scales;
    scales->ndim = of->values->ndim;
    scales->shape[0] = of->values->shape[0];
    scales->stride[0] = group_stride;
    scales->shape[row_dim] = for_each_row ? of->values->shape[row_dim] : 1;
    scales->stride[row_dim] = row_stride;
    scales->shape[row_dim + 1] = scales->stride[row_dim + 1] = 1;
    if (of->block->k == 0)
        *of->block = for_each_row ? each_row : whole_matrix;
}

/* Scales with fewer dimensions than their operand are one number, or have the operand's first dimensions. */
static bool add_dimensions(const call_site *site, const operand *of) {
    const dg_tensor *values = of->values, *scales = of->scales;
    const int row_dim = values->ndim - 2;
    const bool is_single = scales->ndim == 0 || (scales->shape[0] == 1 && scales->shape[scales->ndim - 1] == 1);
    for (int dim = 0; dim < scales->ndim && !is_single; dim++)
        if (scales->shape[dim] != values->shape[dim] && (dim < row_dim || scales->shape[dim] != 1))
            return REFUSE("%s: %c_scale.shape[%d] = %lld: must be %lld as in %c, for a scale for each %s. Scales in "
                          "blocks have %d dimensions",
                          site->function, of->letter, dim, (long long)scales->shape[dim], (long long)values->shape[dim],
                          of->letter, dim == row_dim ? "row" : "matrix", values->ndim);
    /* An operand of one row has one scale either way. */
    const bool for_each_row = scales->ndim > row_dim && scales->shape[row_dim] == values->shape[row_dim];
    set_column(of, is_single ? 0 : scales->stride[0], for_each_row && (!is_single || of->block->rows != DG_WHOLE),
               scales->stride[row_dim]);
    return true;
}

/* torch._scaled_mm takes B transposed, and so its scales as [1, N]. */
static bool turn_row_of_channels(const call_site *site, const operand *of) {
    const int row_dim = of->values->ndim - 2;
    const int64_t n = of->values->shape[row_dim], k = of->values->shape[row_dim + 1];
    const dg_tensor *scales = of->scales;
    if (scales->shape[row_dim] != 1 || scales->shape[row_dim + 1] != n || n < 2 ||
        (row_dim > 0 && scales->shape[0] != of->values->shape[0]))
        return true;
    /* The shape also fits 128x128 blocks, which is what it means beside an A that is scaled in blocks. */
    if (of->block->k == 0 && n <= FP8_BLOCK && n == ceil_div(k, FP8_BLOCK))
        return (of->a_scales->ndim >= 2 && of->a_scales->shape[of->a_scales->ndim - 1] > 1) ||
               REFUSE("%s: b_scale.shape ends with [1, %lld], which at K = %lld may be a scale for each channel or "
                      "for each block: b_block must be 'channel' or '128x128'",
                      site->function, (long long)n, (long long)k);
    set_column(of, scales->stride[0], true, scales->stride[row_dim + 1]);
    return true;
}

/* Whatever is left as it is here, the library takes or names. */
static bool complete_scales(const call_site *site, const operand *of) {
    const int ndim = of->values->ndim;
    const bool scales_matrices = of->scales->dtype != DG_NONE && (ndim == 2 || ndim == 3);
    if (of->block->k == SOME_BLOCKS)
        *of->block = scales_matrices ? likely_block(of) : (dg_scale_block){0};
    if (!scales_matrices || of->block->k > 0)
        return true;
    if (of->scales->ndim < ndim)
        return add_dimensions(site, of);
    return of->letter == 'a' || of->scales->ndim > ndim || turn_row_of_channels(site, of);
}

static void flag_alpha(dg_epilogue *epilogue, uint32_t *flags) {
    if (epilogue->alpha == 1)
        epilogue->alpha = 0;
    else
        *flags |= DG_GEMM_ALPHA;
}

/* Both structs name these members alike. */
#define COMPLETE(site, args)                                                                                           \
    (flag_alpha(&(args)->epilogue, &(args)->flags),                                                                    \
     complete_scales(site, &(operand){'a', &(args)->a, &(args)->a_scale, &(args)->a_block, NULL}) &&                   \
         complete_scales(site, &(operand){'b', &(args)->b, &(args)->b_scale, &(args)->b_block, &(args)->a_scale}))

bool gemm_complete(const call_site *site, void *args) {
    return COMPLETE(site, (dg_gemm_args *)args);
}

bool gemm_complete_grouped(const call_site *site, void *args) {
    return COMPLETE(site, (dg_grouped_gemm_args *)args);
}
