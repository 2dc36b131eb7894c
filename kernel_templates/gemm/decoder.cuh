// What math_dequantize.cuh asks of a decoder: to turn a stage's codes and scales into weights of A's type. Each is its
// code times its scale, rounded once, and perhaps times a power of two that the epilogue or UNIT takes back.
//
// A decoder yields a chunk, 32 of K, of a lane's two rows at a time. In wgmma's first operand a quad of lanes shares a
// row, and its lane t needs k = 8j + 2t and the next, for j = 0 to 3. Those are its four pairs, with the even k low.
#pragma once
#include "gemm/stages.cuh"

constexpr int CHUNK_K = 32;

template <class Policy>
concept IsDecoder = requires(const Policy &decoder, ConsumerWarp warp, const Stage &stage, int pass,
                             const typename Policy::Unit &unit, int chunk, int half, u32 (&pairs)[4]) {
    // As in a Math policy.
    typename Policy::Params;
    typename Policy::ScaleLoad;
    // What the sums are finally multiplied by.
    float{Policy::UNIT};
    Policy{warp};
    // Starts loading what the lane needs of the stage for one pass.
    {decoder.read(stage, pass)};
    // `half` is 0 for the lane's first row, and 1 for the one 8 rows on.
    Policy::decode(unit, chunk, half, pairs);
};
