#include "gpu/support/gemm_on_host.h"

#include "dgjit/quantize.h"
#include "ops/tensor.h"

host_tensor on_host(op_trial *trial, int slot) {
    const gemm_tensor *tensor = &((const gemm_trial *)trial->state)->tensors[slot];
    const dg_tensor *view = &tensor->view;
    uint8_t *host = gpu_alloc_host(trial->gpu, tensor->buffer.bytes);
    assert_non_null(host);
    return (host_tensor){
        {view->data, view->dtype, 2, {view->shape[1], view->shape[2]}, {view->stride[1], view->stride[2]}},
        tensor->buffer.bytes,
        host};
}

void inputs_on_host(op_trial *trial, host_tensor inputs[HOST_INPUTS]) {
    for (int slot = 0; slot < HOST_INPUTS; slot++)
        inputs[slot] =
            slot != GEMM_D && gemm_buffer_of(trial, slot).bytes > 0 ? on_host(trial, slot) : (host_tensor){0};
}

host_tensor multiply_from_host(op_trial *trial, const op_config *config, const host_tensor inputs[HOST_INPUTS]) {
    for (int slot = 0; slot < HOST_INPUTS; slot++)
        if (inputs[slot].bytes > 0)
            gpu_upload(trial->gpu, inputs[slot].view.data, inputs[slot].host, inputs[slot].bytes);
    dg_pack_fp4_args in_place = {sizeof in_place, .input = inputs[GEMM_B].view, .output = inputs[GEMM_B].view};
    in_place.input.dtype = DG_E2M1X2;
    if (in_place.output.dtype == DG_E2M1X2_PACKED)
        assert_ok(dg_pack_fp4(trial->context, &in_place, &trial->queue));
    if (gemm_packs_weights(as_gemm(&trial->call.problem)))
        gemm_pack_weights(trial);
    trial->workload->reset(trial);
    assert_ok(trial_launch(trial, 0, config));
    const host_tensor d = on_host(trial, GEMM_D);
    gpu_download(trial->gpu, d.host, d.view.data, d.bytes);
    assert_ok(gpu_finish(trial->gpu));
    return d;
}

uint8_t *byte_at(const host_tensor *tensor, int64_t row, int64_t column) {
    const dg_tensor *view = &tensor->view;
    return tensor->host + (row * view->stride[0] + column * view->stride[1]) * dtype_bytes(view->dtype);
}

float *float_at(const host_tensor *tensor, int64_t row, int64_t column) {
    return (float *)byte_at(tensor, row, column);
}

int nibble_at(const host_tensor *tensor, int64_t row, int64_t k) {
    return *byte_at(tensor, row, k / 2) >> (k % 2 * 4) & 0xF;
}
