/* What the host does with a Mega MoE buffer besides running the layer: weights, failures and resets. */
#include "base/arith.h"
#include "base/sized_struct.h"
#include "dgjit/quantize.h"
#include "ops/moe/layout.h"
#include "ops/tensor.h"
#include "runtime/fault_text.h"
#include "runtime/gpu_state.h"
#include "runtime/launch.h"

#define BUFFER_FUNCTIONS(X) X(cuMemsetD8Async, 3020) X(cuMemcpyDtoHAsync, 3020) X(cuStreamSynchronize, 2000)

typedef struct {
    CUdeviceptr buffer;
    CUstream stream;
    struct {
        BUFFER_FUNCTIONS(DRIVER_MEMBER)
    } cuda;
    MoeFailure failure;
} header_access;

static dg_status resolve(const gpu_state *gpu, header_access *access) {
    TRY(gpu_state_expect_live(gpu));
#define RESOLVE(name, version) {#name, version, &access->cuda.name},
    const driver_symbol symbols[] = {BUFFER_FUNCTIONS(RESOLVE)};
#undef RESOLVE
    return driver_resolve(symbols, COUNT_OF(symbols));
}

/* The caller then knows of the buffer's failure or is rid of it, so no later call need report it. */
static dg_status finish(gpu_state *gpu, const header_access *access) {
    TRY(DRIVER_CALL(&access->cuda, cuStreamSynchronize, access->stream));
    fault_channel_dismiss_moe(gpu->faults, access->buffer);
    return DG_OK;
}

static dg_status read_failure(gpu_state *gpu, void *argument) {
    header_access *access = argument;
    TRY(resolve(gpu, access));
    /* First, since a copy to pageable memory that has to wait would hold up other threads' calls to the driver. */
    TRY(DRIVER_CALL(&access->cuda, cuStreamSynchronize, access->stream));
    TRY(DRIVER_CALL(&access->cuda, cuMemcpyDtoHAsync, &access->failure, access->buffer + offsetof(MoeHeader, failure),
                    sizeof access->failure, access->stream));
    return finish(gpu, access);
}

static dg_status zero_header(gpu_state *gpu, void *argument) {
    header_access *access = argument;
    TRY(resolve(gpu, access));
    TRY(DRIVER_CALL(&access->cuda, cuMemsetD8Async, access->buffer, 0, sizeof(MoeHeader), access->stream));
    return finish(gpu, access);
}

static dg_status with_header(dg_context *context, const void *buffer, const dg_queue *given,
                             dg_status (*body)(gpu_state *gpu, void *argument), header_access *access) {
    dg_queue queue;
    TRY(moe_expect_buffer("buffer", buffer));
    TRY(queue_read(given, &queue));
    *access = (header_access){.buffer = (CUdeviceptr)(uintptr_t)buffer, .stream = queue.stream};
    return with_gpu_state(context, queue.stream, body, access);
}

static dg_status explain(MoeFailure failure) {
    if (failure.bits == 0)
        return DG_OK;
    text words = {0};
    moe_failure_describe(failure.bits, &words);
    error_set("%s", text_string(&words));
    text_free(&words);
    return failure.is.kind >= RANK_ABSENT && failure.is.kind <= BLOCKS_STALLED ? DG_UNAVAILABLE : DG_INVALID;
}

dg_status dg_moe_check(dg_context *context, const void *buffer, const dg_queue *queue, dg_moe_failure *failure) {
    header_access access = {0};
    const dg_status status = with_header(context, buffer, queue, read_failure, &access);
    if (failure != NULL)
        *failure = (dg_moe_failure){access.failure.is.kind, access.failure.is.reporter, access.failure.is.culprit,
                                    access.failure.is.call};
    return report(__func__, status != DG_OK ? status : explain(access.failure));
}

dg_status dg_moe_reset(dg_context *context, void *buffer, const dg_queue *queue) {
    header_access access;
    return report(__func__, with_header(context, buffer, queue, zero_header, &access));
}

static dg_status expect_scales_of(const dg_tensor *weights, const dg_tensor *scales) {
    TRY(tensor_expect("weights", weights, DTYPE_BIT(DG_E2M1X2), 3));
    if (weights->shape[2] % 16 != 0)
        return FAIL(DG_UNSUPPORTED, "weights.shape[2] = %lld: must be a multiple of 16", (long long)weights->shape[2]);
    TRY(tensor_expect("out_scales", scales, DTYPE_BIT(DG_UE8M0X4), 3));
    TRY(tensor_expect_extent("out_scales", scales, 0, weights->shape[0], "G, from weights"));
    TRY(tensor_expect_extent("out_scales", scales, 1, weights->shape[1], "N, from weights"));
    return tensor_expect_extent("out_scales", scales, 2, MOE_SCALE_BLOCKS(2 * weights->shape[2]),
                                "K / 128, rounded up");
}

static dg_status transform_weights(dg_context *context, const dg_moe_transform_weights_args *given,
                                   const dg_queue *queue) {
    static const struct_format format = {"args", sizeof *given, sizeof *given, 0};
    dg_moe_transform_weights_args args;
    TRY(sized_struct_read(&format, given, &args));
    TRY(expect_scales_of(&args.weights, &args.out_scales));
    const dg_pack_fp4_args codes = {.size = sizeof codes, .input = args.weights, .output = args.out_weights};
    const dg_transform_scales_args scales = {.size = sizeof scales, .input = args.scales, .output = args.out_scales};
    /* Packing may be in place and cannot be repeated, so it comes last, and is checked before anything is written. */
    op_call checked;
    const op_function *pack = op_find_function(DG_FN_PACK_FP4);
    TRY(report(pack->name, op_describe(pack, &codes, true, &checked)));
    TRY(dg_transform_scales(context, &scales, queue));
    return dg_pack_fp4(context, &codes, queue);
}

dg_status dg_moe_transform_weights(dg_context *context, const dg_moe_transform_weights_args *args,
                                   const dg_queue *queue) {
    return report(__func__, transform_weights(context, args, queue));
}
