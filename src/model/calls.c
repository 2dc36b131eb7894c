#include "model/calls.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Far above the longest call and reason: all that goes into them is numbers and short names. */
enum { LINE_BYTES = 512 };

#define FORMAT_LINE(line, format)                                                                                      \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        vsnprintf(line, sizeof(line), format, arguments);                                                              \
        va_end(arguments);                                                                                             \
    } while (0)

void calls_begin_weightless(model_calls *calls, const char *layer) {
    calls->layer = layer;
    calls->layer_noted = false;
    calls->weights = (part_weights){0};
}

void calls_begin(model_calls *calls, const char *layer, model_part part) {
    calls_begin_weightless(calls, layer);
    calls->weights = calls->model->weights.parts[part];
    if (*calls->weights.unserved)
        calls_skip(calls, "weights are %s, and the operators take BF16, FP8 in blocks of 128x128, or MXFP4",
                   calls->weights.unserved);
}

void calls_skip(model_calls *calls, const char *format, ...) {
    if (calls->status != DG_OK || calls->layer_noted)
        return;
    char reason[LINE_BYTES];
    FORMAT_LINE(reason, format);
    /* A reason may quote the file, and must stay on its line. */
    for (char *at = reason; *at; at++)
        if ((unsigned char)*at < ' ')
            *at = '?';
    text_printf(calls->skipped, "%s: %s\n", calls->layer, reason);
    calls->layer_noted = true;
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

void calls_add_rows(model_calls *calls, int64_t max_rows, const char *format, ...) {
    if (calls->status != DG_OK)
        return;
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    call_range range;
    const dg_status status = parse_with_rows(line, max_rows, calls->device, &range);
    if (status == DG_OUT_OF_MEMORY)
        calls->status = status;
    if (status != DG_OK) {
        calls_skip(calls, "%s", error_text());
        return;
    }
    for (int i = calls->first_call; i < calls->list->count; i++)
        if (call_compare_but_rows(&calls->list->calls[i], &range) == 0) {
            call_join_rows(&calls->list->calls[i], &range);
            return;
        }
    calls->status = manifest_add(calls->list, &range);
}

void calls_add_quantizer(model_calls *calls, int64_t max_rows, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    if (!calls->weights.has[WEIGHTS_FP8] && !calls->weights.has[WEIGHTS_FP4])
        return;
    /* On Hopper, engines differ on whether they follow the model's rounding of scales. */
    calls_add_rows(calls, max_rows, "%s", line);
    if (calls->model->weights.power_of_two_scales)
        calls_add_rows(calls, max_rows, "%s power_of_two=1", line);
    if (calls->weights.has[WEIGHTS_FP4])
        for (const char *const *scales = KEYS("ue8m0", "ue8m0x4"); *scales; scales++)
            calls_add_rows(calls, max_rows, "%s block=1x32 scales=%s", line, *scales);
}

void calls_add_gemm(model_calls *calls, int64_t max_rows, const char *format, ...) {
    char line[LINE_BYTES];
    FORMAT_LINE(line, format);
    if (calls->weights.has[WEIGHTS_BF16])
        calls_add_rows(calls, max_rows, "bf16_%s", line);
    if (calls->weights.has[WEIGHTS_FP8])
        calls_add_rows(calls, max_rows, "fp8_%s", line);
    if (!calls->weights.has[WEIGHTS_FP4])
        return;
    for (const char *const *layout = KEYS("packed", "checkpoint"); *layout; layout++)
        for (const char *const *scale = KEYS("fp32", "ue8m0"); *scale; scale++)
            calls_add_rows(calls, max_rows, "fp4_%s b_layout=%s a_scale=%s", line, *layout, *scale);
}

void calls_add_packer(model_calls *calls, int64_t groups, int64_t n, int64_t k) {
    if (calls->weights.has[WEIGHTS_FP4])
        calls_add(calls, "pack_fp4 groups=%" PRId64 " n=%" PRId64 " k=%" PRId64, groups, n, k);
}

void calls_add_linear(model_calls *calls, int64_t n, int64_t k) {
    calls_add_packer(calls, 1, n, k);
    calls_add_quantizer(calls, calls->options.max_tokens, "quantize k=%" PRId64, k);
    calls_add_gemm(calls, calls->options.max_tokens, "dense n=%" PRId64 " k=%" PRId64, n, k);
}

void calls_add_fp32_linear(model_calls *calls, int64_t n, int64_t k) {
    calls_add_gemm(calls, calls->options.max_tokens, "dense n=%" PRId64 " k=%" PRId64 " out=fp32", n, k);
}

int64_t calls_split(model_calls *calls, model_size size, int64_t ranks, const char *option) {
    if (size.value % ranks != 0 && calls->status == DG_OK)
        calls->status =
            JSON_FAIL(calls->file, size.source, "%s: %s gives %" PRId64 ", which %s = %" PRId64 " does not divide",
                      calls->layer, size.source->string, size.value, option, ranks);
    return size.value / ranks;
}
