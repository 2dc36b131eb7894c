/* The part of DLPack's ABI, major version 1, that lends a tensor and names the current stream. It is declared here
 * because distributions package no dlpack.h that has the exchange API. */
#pragma once

#include <stdint.h>

enum { DLPACK_MAJOR = 1, DLPACK_CUDA = 2 };

/* Values of dlpack_tensor.code. */
enum {
    DLPACK_INT = 0,
    DLPACK_UINT = 1,
    DLPACK_FLOAT = 2,
    DLPACK_BFLOAT = 4,
    DLPACK_E4M3 = 10,
    DLPACK_E8M0 = 14,
    DLPACK_E2M1 = 17
};

typedef struct {
    void *data;
    int32_t device_type, device;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

/* Each function returns 0, or sets a Python exception. */
typedef struct {
    uint32_t major, minor;
    const void *earlier_version;
    void (*owning_conversions[3])(void);
    int (*lend_tensor)(void *object, dlpack_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device, void **stream);
} dlpack_exchange;
