// What surrounds a wgmma. The instruction itself, Wgmma<WIDTH>::issue, comes from the prelude.
#pragma once
#include "ptx/basics.cuh"

// A matrix of 128-byte swizzled rows in shared memory. Atoms of 8 rows are 1024 bytes apart. If it is MN-major, rows
// run along K, and blocks of 64 along M or N are 8192 bytes apart.
// The low word of its descriptor; adding 1 to it moves 16 bytes on.
__forceinline__ u32 descriptor_start(u32 address) {
    return (address & 0x3ffff) >> 4 | 8192 >> 4 << 16;
}

__forceinline__ u64 matrix_descriptor(u32 start) {
    return start | u64{1024 >> 4} << 32 | u64{1} << 62;
}

// Stops the compiler from moving uses of registers across the instructions that hand them to wgmma and back.
template <int COUNT>
__forceinline__ void pin_registers(float *registers) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
__forceinline__ void pin_registers(u32 *registers) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(registers[i])::"memory");
}

__forceinline__ void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int REGISTERS>
__forceinline__ void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__forceinline__ void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
