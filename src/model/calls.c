#include "model/calls.h"

#include "base/error.h"
#include "manifest/number.h"
#include "model/layer_calls.h"
#include "model/notes.h"
#include "ops/tensor.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Far above the longest call and reason: all that goes into them is numbers and short names. */
enum { LINE_BYTES = 512 };
/* Ten times what the most varied models have. Each new call is compared with all before it. */
enum { MAX_CALLS = 4096 };

#define FORMAT_LINE(line, format)                                                                                      \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        vsnprintf(line, sizeof(line), format, arguments);                                                              \
        va_end(arguments);                                                                                             \
    } while (0)

static void note_products(model_calls *calls) {
    FOR_EACH_PRODUCT(of, calls) {
        calls->uses_block_scales |= scaled_in_loop(&of->a);
        calls->packs_panels |= of->format->in_panels;
        calls->packs_rows |= !of->format->in_panels && of->b.scale_type != DG_NONE;
        calls->packs_order |= of->reordered;
    }
}

static void use_schemes(model_calls *calls, scheme_set schemes) {
    const model_weights *weights = calls->weights;
    calls->schemes = schemes;
    calls->products.count = 0;
    calls->activation = NULL;
    for (int i = 0; i < weights->scheme_count; i++) {
        const weight_scheme *scheme = &weights->schemes[i];
        if (!(schemes >> i & 1))
            continue;
        if (!products_add(&calls->products, scheme, weights->plain_type))
            notes_add(calls->skipped, calls->part, "weights are %s, which no operator takes", scheme->name);
        calls->uses_mxfp4 |= same_format(&scheme->stored, &mxfp4_weights);
    }
    note_products(calls);
}

void calls_begin(model_calls *calls, const char *part, const char *parent) {
    calls->part = part;
    calls->parent = parent;
    calls->part_noted = calls->biased = false;
    use_schemes(calls, 1U << PLAIN_SCHEME);
}

void calls_use(model_calls *calls, module_class kind, const char *leaf) {
    const int ahead = calls->layer_index - calls->model->layers;
    const module_name module = {calls->layer_index, ahead >= 0 ? ahead : NO_LAYER, calls->parent, leaf,
                                kind == MODULE_EXPERTS};
    scheme_set schemes = 0;
    if (calls->status == DG_OK)
        calls->status = model_weights_of(calls->weights, kind, module, &schemes);
    use_schemes(calls, schemes);
}

static void drop_products_that_refuse(model_calls *calls, cut_axis axis, int64_t share) {
    int kept = 0;
    FOR_EACH_PRODUCT(of, calls) {
        if (product_takes_cut(of, axis, share))
            calls->products.items[kept++] = *of;
        else
            notes_add(calls->skipped, calls->part,
                      "a shard may cut the scale groups of %s only at multiples of 32, and not of %" PRId64,
                      of->b.type == DG_E4M3 ? "FP8 weights" : "MXFP4 weights for FP8 activations", share);
    }
    calls->products.count = kept;
}

void calls_cut(model_calls *calls, cut_axis axis, int64_t share, int64_t ranks) {
    if (axis == CUT_ALONG_K && ranks == 1)
        return;
    const model_weights *weights = calls->weights;
    for (int i = 0; i < weights->scheme_count; i++) {
        const weight_scheme cut = scheme_after_cut(&weights->schemes[i], axis, share);
        if (calls->schemes >> i & 1 && !same_scheme(&cut, &weights->schemes[i]))
            products_add(&calls->products, &cut, weights->plain_type);
    }
    if (ranks > 1)
        drop_products_that_refuse(calls, axis, share);
    note_products(calls);
}

real_key key_unless(const char *name, double value, double usual) {
    real_key key = {""};
    text digits = {0};
    number_format_real(value, &digits);
    if (value != usual)
        snprintf(key.text, sizeof key.text, " %s=%s", name, text_string(&digits));
    text_free(&digits);
    return key;
}

const char *calls_plain_type(const model_calls *calls) {
    return calls_plain_product(calls).format->name;
}

product calls_plain_product(const model_calls *calls) {
    const int64_t type = calls->weights->plain_type;
    const gemm_format *format = gemm_format_for(type, type);
    return (product){format, {type}, {type}, format->kinds};
}

void calls_skip(model_calls *calls, const char *format, ...) {
    if (calls->status != DG_OK || calls->part_noted)
        return;
    char reason[LINE_BYTES];
    FORMAT_LINE(reason, format);
    notes_add(calls->skipped, calls->part, "%s", reason);
    calls->part_noted = true;
}

static dg_status parse_with_rows(const char *line, int64_t max_rows, const device_info *device, call_range *range) {
    char whole[2 * LINE_BYTES];
    const op_definition *op = NULL;
    snprintf(whole, sizeof whole, "%.*s", (int)strcspn(line, " "), line);
    TRY(call_find_operator(whole, &op));
    const op_field *rows = op_rows_field(op);
    if (rows)
        snprintf(whole, sizeof whole, "%s %s=1..%" PRId64, line, rows->name, max_rows);
    TRY(call_parse(rows ? whole : line, range));
    return call_check_or_shorten(range, device);
}

/* Returns false, with the error set, if the operator refuses it. */
static bool add_line(model_calls *calls, const char *line, int64_t max_rows) {
    if (calls->status != DG_OK)
        return true;
    call_range range;
    const dg_status status = parse_with_rows(line, max_rows, calls->device, &range);
    if (status == DG_OUT_OF_MEMORY)
        calls->status = status;
    if (status != DG_OK)
        return false;
    for (int i = calls->first_call; i < calls->list->count; i++)
        if (call_compare_but_rows(&calls->list->calls[i], &range) == 0) {
            call_join_rows(&calls->list->calls[i], &range);
            return true;
        }
    if (calls->list->count - calls->first_call < MAX_CALLS)
        calls->status = manifest_add(calls->list, &range);
    else
        calls->status = JSON_FAIL(calls->file, calls->file->root, "its layers make over %d different calls", MAX_CALLS);
    return true;
}

void calls_add_rows(model_calls *calls, int64_t max_rows, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    if (!add_line(calls, line, max_rows))
        calls_skip(calls, "%s", error_text());
}

bool calls_try(model_calls *calls, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    return add_line(calls, line, calls->options.max_tokens);
}

void calls_add_quantizer(model_calls *calls, int64_t max_rows, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    const char *type = calls_plain_type(calls);
    FOR_EACH_PRODUCT(of, calls) {
        if (of->a.scale_type == DG_NONE)
            continue;
        if (scaled_in_epilogue(&of->a)) {
            calls_add_rows(calls, max_rows, "%s type=%s block=%s", line, type,
                           of->a.scale_block == SCALE_ROW ? "token" : "static");
        } else if (of->a.scale_type == DG_FP32) {
            /* On Hopper, engines differ on whether they follow the model's rounding of scales. */
            for (int rounds = 0; rounds <= calls->weights->power_of_two_scales; rounds++)
                calls_add_rows(calls, max_rows, "%s type=%s block=1x%" PRId64 " power_of_two=%d", line, type,
                               block_k(of->a.scale_block), rounds);
        } else {
            for (const char *const *scales = KEYS("ue8m0", "ue8m0x4"); *scales; scales++)
                calls_add_rows(calls, max_rows, "%s type=%s block=1x32 scales=%s", line, type, *scales);
        }
    }
}

void calls_add_product(model_calls *calls, const product *of, const op_definition *op, int64_t out, int64_t max_rows,
                       const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    text keys = {0};
    product_append_keys(of, op, out != DG_NONE ? out : calls->weights->plain_type, &keys);
    if (keys.failed && calls->status == DG_OK)
        calls->status = FAIL(DG_OUT_OF_MEMORY, "%s: no memory to read it", calls->file->name);
    calls_add_rows(calls, max_rows, "%s %s%s", op->name, line, text_string(&keys));
    text_free(&keys);
}

void calls_add_gemm(model_calls *calls, gemm_kind kind, int64_t out, int64_t max_rows, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    FOR_EACH_PRODUCT(of, calls) {
        const op_definition *op = product_operator(of, kind);
        if (!op) {
            calls_skip(calls, "weights are %s in blocks of %" PRId64 "x%" PRId64 ", which no operator takes",
                       of->b.type == DG_E4M3 ? "FP8" : dtype_name(of->b.type), block_rows(of->b.scale_block),
                       block_k(of->b.scale_block));
            continue;
        }
        calls_add_product(calls, of, op, out, max_rows, "%s", line);
        if (calls->biased || calls->activation)
            calls_add_product(calls, of, op, out, max_rows, "%s bias=%s activation=%s", line,
                              calls->biased ? calls_plain_type(calls) : "none",
                              calls->activation ? calls->activation : "identity");
    }
}

void calls_add_packer(model_calls *calls, int64_t groups, int64_t n, int64_t k) {
    FOR_EACH_PRODUCT(of, calls) {
        if (of->b.type == DG_E2M1X2_PACKED)
            calls_add(calls, "pack_fp4 groups=%" PRId64 " n=%" PRId64 " k=%" PRId64, groups, n, k);
    }
}

void calls_add_norm(model_calls *calls, int64_t max_rows, int64_t k) {
    if (calls->model->has_rms_norms)
        calls_add_rows(calls, max_rows, "rms_norm k=%" PRId64 " normalized=1 out=none type=%s", k,
                       calls_plain_type(calls));
}

/* A linear layer's input comes from a norm if it is the hidden state, or one of attention's latent vectors. Only the
 * first has a residual. A quantized result may be needed in 16 bits too. */
static void add_norms(model_calls *calls, int64_t k) {
    const attention_config *attention = &calls->layer.attention;
    const bool is_hidden = k == calls->model->hidden;
    if (!calls->model->has_rms_norms || !(is_hidden || k == attention->q_rank || k == attention->kv_rank))
        return;
    for (int residual = 0; residual <= is_hidden; residual++) {
        calls_add(calls, "rms_norm k=%" PRId64 " residual=%d normalized=1 out=none type=%s", k, residual,
                  calls_plain_type(calls));
        for (int normalized = 0; normalized <= 1; normalized++)
            calls_add_quantizer(calls, calls->options.max_tokens, "rms_norm k=%" PRId64 " residual=%d normalized=%d", k,
                                residual, normalized);
    }
}

void calls_add_linear(model_calls *calls, int64_t n, int64_t k) {
    add_norms(calls, k);
    calls_add_packer(calls, 1, n, k);
    calls_add_quantizer(calls, calls->options.max_tokens, "quantize k=%" PRId64, k);
    calls_add_gemm(calls, GEMM_DENSE, DG_NONE, calls->options.max_tokens, "n=%" PRId64 " k=%" PRId64, n, k);
    add_packed_linear(calls, n, k);
}

void calls_add_module(model_calls *calls, const char *leaf, int64_t n, int64_t k) {
    calls_use(calls, MODULE_LINEAR, leaf);
    calls_add_linear(calls, n, k);
}

void calls_add_row_parallel(model_calls *calls, const char *leaf, int64_t n, int64_t k) {
    calls_use(calls, MODULE_LINEAR, leaf);
    calls_cut(calls, CUT_ALONG_K, k, calls->options.tp);
    calls_add_linear(calls, n, k);
}

void calls_add_fp32_linear(model_calls *calls, int64_t n, int64_t k) {
    calls_add_gemm(calls, GEMM_DENSE, DG_FP32, calls->options.max_tokens, "n=%" PRId64 " k=%" PRId64, n, k);
}

int64_t calls_split(model_calls *calls, model_size size, int64_t ranks, const char *option) {
    if (size.value % ranks != 0 && calls->status == DG_OK)
        calls->status =
            JSON_FAIL(calls->file, size.source, "%s: %s gives %" PRId64 ", which %s = %" PRId64 " does not divide",
                      calls->part, size.source->string, size.value, option, ranks);
    return size.value / ranks;
}

int64_t calls_split_by_tp(model_calls *calls, model_size size) {
    return calls_split(calls, size, calls->options.tp, "--tp");
}

int64_t calls_split_or_replicate(model_calls *calls, model_size heads) {
    return calls->options.tp % heads.value == 0 ? 1 : calls_split_by_tp(calls, heads);
}
