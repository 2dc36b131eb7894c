// What orders each hand-over of memory between warps, blocks and kernels, in the terms of the PTX memory model. Every
// such place names its rule in brackets.
//
// [barrier]  A thread's plain accesses before it arrives at a barrier come before another's after that one has waited:
//            arriving releases and waiting acquires. That holds for __syncwarp, bar.sync and mbarriers within a block,
//            and for the cluster's barrier unless the arrival is relaxed. Votes, shuffles and elect order nothing.
// [bytes]    A TMA copy or st.async completes on an mbarrier, and whoever waits there sees the bytes, with no fence.
// The
//            phase must not end before they are expected, so they are always announced by an arrival that it counts.
//            A bare expect_tx is relaxed: the phase's last arrival can overtake it.
// [cp.async] cp.async.mbarrier.arrive publishes the thread's earlier cp.async copies, and nothing else.
// [proxy]    TMA and wgmma work in the async proxy, which [barrier] and [flag] do not reach. Between a plain read or
// write
//            and their later access to the same bytes, the chain of hand-overs must also pass a proxy fence. Without
//            one an arrival can overtake the warp's own loads, and a TMA copy then lands before they read.
// [done]     An access that has completed cannot meet a later write, at any scope or proxy. wgmma's reads are complete
//            after wgmma.wait_group, and so are the loads that made its register operands; a TMA store's are after
//            cp.async.bulk.wait_group.read. Any other load counts only if the signal depends on its value, by the
//            model's axiom against values out of thin air. Signals that need no more than this may be relaxed, or have
//            a narrower scope than the cluster, whose releases cost a fence across the whole GPU.
// [flag]     A release on a word of global memory, then an acquire that reads it, orders what the releasing thread did
//            or had itself acquired before. Both have a scope that covers the two threads.
// [grid]     griddepcontrol.wait returns once the stream's earlier kernels have ended and their accesses are visible.
//            Every kernel waits, so that this carries down a chain of them. Tensor maps need more: ptx/tensor_map.cuh.
// [settled]  A kernel that lets the next one start only after its own wait passes that on: whatever the kernels before
//            it wrote is final by then. So the next may read such memory without waiting, after read_settled_memory
//            or with load_settled. So may every kernel after it.
// [guess]    Before its wait, a kernel may also read with load_settled what earlier ones may still write, but only to
//            choose what to prefetch into L2, and after checking that the address lies within its tensor.
#pragma once

// For shared memory.
__forceinline__ void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__forceinline__ void fence_proxy_async_global() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Under WITH_JITTER, one call in 16 pauses the warp for up to 4 us. It stands at every hand-over, so that a stress test
// meets orders of events that a quiet GPU never produces. Other builds have no trace of it.
__forceinline__ void jitter() {
#ifdef WITH_JITTER
    asm volatile("{ .reg .b32 r; .reg .pred p; mov.u32 r, %clock; mul.lo.u32 r, r, 0x9e3779b1;"
                 "setp.lt.u32 p, r, 0x10000000; shr.u32 r, r, 16; @p nanosleep.u32 r; }" ::
                     : "memory");
#endif
}

__forceinline__ void sync_block() {
    __syncthreads();
    jitter();
}

// [grid]. Only L2 prefetches, [settled] reads, [guess] and copies of constant weights may touch global memory first.
__forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    jitter();
}

// [settled]. It drops what the SM's L1 may still hold of that memory.
__forceinline__ void read_settled_memory() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    fence_proxy_async_global();
    jitter();
}

// Once every block has called this or ended, the stream's next kernel may start and run up to its own wait.
__forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
