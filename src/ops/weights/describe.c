/* From the arguments of dg_pack_weights to the calls of its parts. */
#include "ops/weights/pack.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

enum { OUTPUT_ALIGNMENT = 16 };

static const char *const address_names[] = {"codes",       "scales", "zero_points", "tensor_scale",
                                            "group_index", "output", NULL};

typedef struct {
    const dg_tensor *in_slot[PACK_OUTPUT + 1];
} part_tensors;

static part_tensors tensors_of(const dg_pack_weights_args *args, int index) {
    const dg_weights_part *part = &args->parts[index];
    return (part_tensors){
        {&part->codes, &part->scales, &part->zero_points, &part->tensor_scale, &args->group_index, &args->output}};
}

pack_problem pack_problem_of(const weights_source *source, const weights_packing *packing, int part) {
    const dg_pack_weights_args *args = source->args;
    const dg_weights_part *given = &args->parts[part];
    const source_part *own = &source->parts[part];
    pack_problem pack = {.rows = own->rows,
                         .k = source->k,
                         .first_k = source->k > 0 ? source->first_k : 0,
                         .experts = source->experts,
                         .layout = args->layout,
                         .code_type = source->code_type,
                         .scale_type = source->scale_type,
                         .block_rows = own->block.rows ? own->block.rows : 1,
                         .block_k = own->block.k,
                         .has_zero_points = tensor_present(&given->zero_points),
                         .is_indexed = tensor_present(&args->group_index),
                         .activations = packing->format.flags & DG_WEIGHTS_FOR_E4M3 ? DG_E4M3 : DG_BF16,
                         .format = packing->format,
                         .block = own->block,
                         .flags = args->flags,
                         .has_tensor_scale = tensor_present(&given->tensor_scale),
                         .first_row = own->first_row,
                         .is_last = part + 1 == source->part_count,
                         .lead = packing->lead,
                         .is_ragged = packing->is_ragged,
                         .groups = source->groups,
                         .code_bytes = given->codes.shape[column_dim(source)] * dtype_bytes(given->codes.dtype),
                         .output_stride = tensor_stride_bytes(&args->output, args->output.ndim - 2),
                         .codes = own->codes,
                         .scales = own->scales,
                         .zero_points = own->zero_points,
                         .tensor_scale = own->tensor_scale,
                         .group_index = source->group_index};
    for (int i = 0; i < part; i++)
        pack.first_packed_row += source->parts[i].rows;
    return pack;
}

static dg_status describe_part(const void *any_args, bool check_addresses, op_call *call) {
    const pack_part_args *args = any_args;
    (void)check_addresses;
    call->op = &pack_weights_op;
    *(pack_problem *)&call->problem = pack_problem_of(args->source, args->packing, args->part);
    return take_addresses(address_names, tensors_of(args->source->args, args->part).in_slot, false, call);
}

static dg_status check_output(const weights_source *source, const dg_weights_format *format) {
    const dg_tensor *output = &source->args->output;
    const int last = source->has_experts;
    TRY(expect_per_expert(source, "output", output, DTYPE_BIT(DG_UINT8), 1));
    TRY(tensor_expect_extent("output", output, last, weights_layout_of(format).bytes, "from dg_packed_format"));
    TRY(tensor_expect_strides("output", output, last, OUTPUT_ALIGNMENT));
    return tensor_expect_no_overlap("output", output);
}

static uintptr_t end_of(const dg_tensor *tensor) {
    int64_t bytes = dtype_bytes(tensor->dtype);
    for (int dim = 0; dim < tensor->ndim; dim++)
        bytes += (tensor->shape[dim] - 1) * tensor_stride_bytes(tensor, dim);
    return (uintptr_t)tensor->data + (uintptr_t)bytes;
}

static dg_status check_input_address(const char *name, const dg_tensor *input, const dg_tensor *output) {
    if (!tensor_present(input) || tensor_empty(input))
        return DG_OK;
    TRY(tensor_expect_address(name, input, dtype_bytes(input->dtype)));
    if (!tensor_empty(output) && (uintptr_t)input->data < end_of(output) && (uintptr_t)output->data < end_of(input))
        return FAIL(DG_INVALID, "output.data = %p: must not overlap %s, as packing does not work in place",
                    output->data, name);
    return DG_OK;
}

static dg_status check_all_addresses(const weights_source *source) {
    const dg_pack_weights_args *args = source->args;
    TRY(tensor_expect_address("output", &args->output, OUTPUT_ALIGNMENT));
    for (int part = 0; part < source->part_count; part++)
        for (int slot = 0; slot < PACK_GROUP_INDEX; slot++)
            TRY(check_input_address(name_in_part(part, address_names[slot]).text, tensors_of(args, part).in_slot[slot],
                                    &args->output));
    return check_input_address("group_index", &args->group_index, &args->output);
}

dg_status pack_read_call(const dg_pack_weights_args *args, bool check_addresses, weights_source *source,
                         weights_packing *packing) {
    TRY(weights_read_source(args, source));
    TRY(weights_choose_packing(source, packing));
    TRY(check_output(source, &packing->format));
    return check_addresses ? check_all_addresses(source) : DG_OK;
}

static dg_status describe_first_part(const void *args, bool check_addresses, op_call *call) {
    weights_source source;
    weights_packing packing;
    TRY(pack_read_call(args, check_addresses, &source, &packing));
    return describe_part(&(pack_part_args){.source = &source, .packing = &packing}, false, call);
}

const op_function pack_weights_function = {DG_FN_PACK_WEIGHTS, "dg_pack_weights", sizeof(dg_pack_weights_args),
                                           address_names, describe_first_part};
const op_function pack_part_function = {DG_FN_PACK_WEIGHTS, "dg_pack_weights", sizeof(pack_part_args), address_names,
                                        describe_part};
