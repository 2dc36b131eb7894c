// Signals between blocks, and between GPUs.
#pragma once
#include "ptx/basics.cuh"

__forceinline__ u32 load_acquire(const u32 *from) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

// Reads [settled] memory past the SM's L1, and so needs no read_settled_memory.
__forceinline__ u32 load_settled(const void *from) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

// Releases the writes of this thread, and of those that it has met at a barrier since: [flag].
__forceinline__ void add_release(u32 *to, u32 addend) {
    jitter();
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(addend) : "memory");
}

// Adds 1, modulo 2^31, and returns the old value. ptxas would rewrite a plain addition into code that waits for that.
__forceinline__ u32 take_ticket(u32 *counter) {
    u32 ticket;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(ticket) : "l"(counter) : "memory");
    return ticket;
}

// A word in the shared memory of another block of the cluster, and how that block reads it.
__forceinline__ void post_to_peer(u32 address, u32 value) {
    jitter();
    asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

__forceinline__ u32 read_post(u32 address) {
    u32 value;
    asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

__forceinline__ void fence_in_cluster() {
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
}

__forceinline__ u64 load_across_gpus(const u64 *from) {
    u64 value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

__forceinline__ u64 load_acquire_across_gpus(const u64 *from) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

__forceinline__ void store_release_across_gpus(u64 *to, u64 value) {
    jitter();
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__forceinline__ void fence_across_gpus() {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

__forceinline__ i64 nanoseconds() {
    i64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
