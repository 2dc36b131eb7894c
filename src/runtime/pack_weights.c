/* dg_packed_format, and dg_pack_weights, which runs one call for each part. */
#include "base/sized_struct.h"
#include "ops/weights/layout.h"
#include "ops/weights/pack.h"
#include "runtime/context.h"
#include "runtime/runtime.h"

static const struct_format args_format = {.name = "args",
                                          .first_bytes = sizeof(dg_pack_weights_args),
                                          .bytes = sizeof(dg_pack_weights_args),
                                          .known_flags = UINT32_MAX /* weights_read_source knows them. */};

static dg_status packed_format(const dg_pack_weights_args *given, dg_weights_format *format, uint64_t *bytes) {
    if (format == NULL || bytes == NULL)
        return FAIL(DG_INVALID, "%s is null", format == NULL ? "format" : "bytes");
    dg_pack_weights_args args;
    weights_source source;
    weights_packing packing;
    TRY(sized_struct_read(&args_format, given, &args));
    TRY(weights_read_source(&args, &source));
    TRY(weights_choose_packing(&source, &packing));
    *format = packing.format;
    *bytes = (uint64_t)weights_layout_of(format).bytes;
    return DG_OK;
}

dg_status dg_packed_format(const dg_pack_weights_args *args, dg_weights_format *format, uint64_t *bytes) {
    return report(__func__, packed_format(args, format, bytes));
}

dg_status dg_pack_weights(dg_context *context, const dg_pack_weights_args *args, const dg_queue *queue) {
    dg_pack_weights_args copy;
    weights_source source;
    weights_packing packing;
    TRY(report(__func__, sized_struct_read(&args_format, args, &copy)));
    TRY(report(__func__, pack_read_call(&copy, true, &source, &packing)));
    for (int part = 0; part < source.part_count; part++)
        TRY(runtime_call(context, &pack_part_function,
                         &(pack_part_args){sizeof(pack_part_args), 0, &source, &packing, part}, queue, NULL));
    return DG_OK;
}
