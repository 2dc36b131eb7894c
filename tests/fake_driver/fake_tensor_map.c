/* The rules that cuda.h states for cuTensorMapEncodeTiled, for the types and modes that dgjit uses. */
#include "fake_driver/fake_driver.h"

#include <string.h>

_Static_assert(sizeof(fake_tensor_map) <= sizeof(CUtensorMap), "a map holds its own description");

static unsigned element_bytes(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
        return 1;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
        return 2;
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
        return 4;
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
        return 8;
    default:
        return 0;
    }
}

static bool aligned(const CUtensorMap *map, const void *address) {
    return (uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
                                void *globalAddress, const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                const cuuint32_t *boxDim, const cuuint32_t *elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2Promotion, CUtensorMapFloatOOBfill oobFill) {
    CUdevice device = 0;
    if (cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (fake_driver.capability[device] < 90)
        return CUDA_ERROR_NOT_SUPPORTED;
    const unsigned row_bytes = boxDim[0] * element_bytes(tensorDataType);
    if (!aligned(tensorMap, globalAddress) || tensorRank < 1 || tensorRank > 5 || row_bytes == 0 ||
        row_bytes % 16 != 0 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle > CU_TENSOR_MAP_SWIZZLE_128B ||
        (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && row_bytes > 16U << swizzle) ||
        l2Promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B || oobFill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
        return CUDA_ERROR_INVALID_VALUE;

    fake_tensor_map map = {.address = globalAddress,
                           .type = (uint8_t)tensorDataType,
                           .rank = (uint8_t)tensorRank,
                           .swizzle = (uint8_t)swizzle,
                           .promotion = (uint8_t)l2Promotion};
    for (unsigned i = 0; i < tensorRank; i++) {
        if (globalDim[i] < 1 || globalDim[i] > 1ULL << 32 || boxDim[i] < 1 || boxDim[i] > 256 ||
            elementStrides[i] < 1 || elementStrides[i] > 8)
            return CUDA_ERROR_INVALID_VALUE;
        map.extent[i] = globalDim[i];
        map.box[i] = (uint16_t)boxDim[i];
    }
    for (unsigned i = 0; i + 1 < tensorRank; i++) {
        if (globalStrides[i] % 16 != 0 || globalStrides[i] >= 1ULL << 40)
            return CUDA_ERROR_INVALID_VALUE;
        map.stride_bytes[i] = globalStrides[i];
    }
    memset(tensorMap, 0, sizeof *tensorMap);
    memcpy(tensorMap, &map, sizeof map);
    atomic_fetch_add_explicit(&fake_driver.encodes, 1, memory_order_relaxed);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *tensorMap, void *globalAddress) {
    fake_tensor_map *map = (fake_tensor_map *)tensorMap;
    if (!aligned(tensorMap, globalAddress) || map->rank == 0)
        return CUDA_ERROR_INVALID_VALUE;
    map->address = globalAddress;
    return CUDA_SUCCESS;
}
