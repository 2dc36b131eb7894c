/* The GEMMs' default cases. The timed ones are the layers of DeepSeek-class models. */
#include "base/arith.h"
#include "harness/gemm/state.h"

typedef struct {
    int first, second;
} size_pair;

static void add_dense(text *lines, const char *op, const int *ms, int m_count, const size_pair *nks, int nk_count) {
    for (int i = 0; i < m_count; ++i)
        for (int j = 0; j < nk_count; ++j)
            text_printf(lines, "%s m=%d n=%d k=%d\n", op, ms[i], nks[j].first, nks[j].second);
}

static void add_experts(text *lines, const char *op, const size_pair *groups_and_rows, int count) {
    static const size_pair nks[] = {{4096, 7168}, {7168, 2048}, {4096, 4096}, {4096, 2048}};
    for (int i = 0; i < count; ++i)
        for (int j = 0; j < COUNT_OF(nks); ++j)
            text_printf(lines, "%s groups=%d rows=%d n=%d k=%d\n", op, groups_and_rows[i].first,
                        groups_and_rows[i].second, nks[j].first, nks[j].second);
}

static void add_quantized(text *lines) {
    static const char *const formats[] = {"mxfp4 acts=bf16", "nvfp4 acts=bf16", "int4 acts=bf16", "int4 acts=e4m3",
                                          "e4m3_channel acts=e4m3"};
    static const char *const rows[][2] = {{"dense", "m=1"},
                                          {"dense", "m=16"},
                                          {"dense", "m=128"},
                                          {"dense", "m=4096"},
                                          {"masked", "groups=32 rows=4"},
                                          {"masked", "groups=32 rows=64"},
                                          {"contiguous", "groups=32 rows=1024"}};
    static const size_pair nks[] = {{4096, 7168}, {7168, 2048}};
    for (int i = 0; i < COUNT_OF(rows); ++i)
        for (int format = 0; format < COUNT_OF(formats); ++format)
            for (int j = 0; j < COUNT_OF(nks); ++j)
                text_printf(lines, "quant_%s weights=%s %s n=%d k=%d\n", rows[i][0], formats[format], rows[i][1],
                            nks[j].first, nks[j].second);
}

void gemm_bench_cases(text *lines) {
    static const int fp8_ms[] = {1, 16, 64, 128, 512, 4096}, bf16_ms[] = {1, 128, 4096};
    static const size_pair fp8_nks[] = {{2112, 7168},  {576, 7168},  {24576, 1536}, {32768, 512},
                                        {7168, 16384}, {4096, 7168}, {7168, 2048}};
    static const size_pair bf16_nks[] = {{256, 7168}, {2112, 7168}, {7168, 2048}, {4096, 7168}};
    static const size_pair contiguous[] = {{4, 8192}, {32, 256}, {32, 1024}};
    static const size_pair masked[] = {{32, 4}, {32, 20}, {32, 64}, {32, 192}, {6, 20}, {6, 1024}};
    enum { DECODING_CASES = 3 };
    static const int reduced[] = {129, 4096}, tokens[] = {4, 128, 4096};

    add_dense(lines, "fp8_dense", fp8_ms, COUNT_OF(fp8_ms), fp8_nks, COUNT_OF(fp8_nks));
    add_dense(lines, "bf16_dense", bf16_ms, COUNT_OF(bf16_ms), bf16_nks, COUNT_OF(bf16_nks));
    add_experts(lines, "fp8_contiguous", contiguous, COUNT_OF(contiguous));
    add_experts(lines, "fp8_masked", masked, COUNT_OF(masked));
    add_experts(lines, "fp4_contiguous", contiguous + 1, COUNT_OF(contiguous) - 1);
    add_experts(lines, "fp4_masked", masked, DECODING_CASES);
    add_quantized(lines);
    text_printf(lines, "fp8_wgrad m=4096 n=4096 k=7168\nfp8_wgrad m=7168 n=4096 k=2048\n");
    for (int i = 0; i < COUNT_OF(reduced); ++i)
        for (int size = 128; size <= 384; size += 128)
            text_printf(lines, "bmk_bnk_mn s=%d m=%d n=%d k=%d\n", reduced[i], size, 512 - size, size);
    for (int i = 0; i < COUNT_OF(tokens); ++i)
        text_printf(lines, "bhr_hdr_bhd b=%d h=128 r=512 d=128\nbhr_hdr_bhd b=%d h=8 r=4096 d=1024\n", tokens[i],
                    tokens[i]);
}

void gemm_check_cases(text *lines) {
    static const char *const cases[] = {
        "fp8_dense m=1 n=2112 k=7168",
        "fp8_dense m=16 n=576 k=7168",
        "fp8_dense m=7 n=24 k=144",
        "fp8_dense m=64 n=4096 k=2048",
        "fp8_dense m=133 n=2112 k=2880",
        "fp8_dense m=200 n=2048 k=7168",
        "fp8_dense m=512 n=7168 k=2048",
        "fp8_dense m=4096 n=4096 k=1536",
        "fp8_dense m=20 n=576 k=1152 out=fp32 c=1",
        "fp8_dense m=700 n=1096 k=1152 c=1",
        "fp8_dense m=133 n=1024 k=512 head_left=128 head_mid=64 head_right=128",
        "fp8_wgrad m=1000 n=1096 k=2048",
        "fp8_wgrad m=24 n=576 k=1152",
        "bf16_dense m=1 n=256 k=7168",
        "bf16_dense m=133 n=2112 k=2888",
        "bf16_dense m=2048 n=4096 k=1024",
        "bf16_dense m=264 n=584 k=1000 a_major=mn",
        "bf16_dense m=20 n=584 k=1000 b_major=mn",
        "bf16_dense m=1000 n=1096 k=520 out=fp32 c=1 a_major=mn b_major=mn",
        "bf16_dense m=700 n=1076 k=1076 bias=bf16",
        "bf16_dense m=7 n=1 k=2048",
        "bf16_dense m=1000 n=5027 k=768",
        "fp8_dense m=133 n=333 k=88 out=fp32 c=1",
        "fp8_contiguous groups=8 rows=100 n=333 k=40",
        "fp4_masked groups=8 rows=20 n=333 k=360 a_scale=ue8m0",
        "bmk_bnk_mn s=129 m=128 n=384 k=128",
        "bmk_bnk_mn s=1000 m=256 n=256 k=256",
        "bmk_bnk_mn s=7 m=133 n=72 k=200 out=bf16 c=0",
        "bhr_hdr_bhd b=4 h=128 r=512 d=128",
        "bhr_hdr_bhd b=133 h=8 r=1024 d=264",
        "bhr_hdr_bhd b=20 h=8 r=1024 d=256 type=fp8",
        "bhr_hdr_bhd b=700 h=3 r=1152 d=264 type=fp8",
        "bhd_hdr_bhr b=4 h=128 r=512 d=128",
        "bhd_hdr_bhr b=700 h=8 r=520 d=136",
        "fp8_contiguous groups=8 rows=256 n=2112 k=1152",
        "fp8_contiguous groups=4 rows=1000 n=1024 k=2048 layout=prefix_sums",
        "fp8_contiguous groups=32 rows=40 n=576 k=1152 layout=offsets",
        "fp8_contiguous groups=16 rows=20 n=576 k=1152 alignment=16 keep_padding=1",
        "fp8_contiguous groups=16 rows=50 n=576 k=1152 m=1001",
        "bf16_contiguous groups=32 rows=3 n=576 k=520 m=101",
        "bf16_contiguous groups=8 rows=256 n=2112 k=1000",
        "bf16_contiguous groups=8 rows=100 n=576 k=520 layout=offsets b_major=mn",
        "fp8_masked groups=32 rows=4 n=1024 k=2048",
        "fp8_masked groups=8 rows=64 n=2112 k=1152",
        "fp8_masked groups=6 rows=1024 n=1024 k=1152",
        "bf16_masked groups=32 rows=20 n=576 k=1000",
        "bf16_masked groups=8 rows=192 n=1096 k=520",
        "fp4_dense m=1 n=2112 k=7168",
        "fp4_dense m=133 n=584 k=2880 b_layout=checkpoint a_scale=ue8m0",
        "fp4_dense m=700 n=1096 k=1152 out=fp32 c=1",
        "fp4_contiguous groups=8 rows=256 n=2112 k=1152",
        "fp4_contiguous groups=32 rows=40 n=576 k=1152 layout=offsets b_layout=checkpoint",
        "fp4_contiguous groups=8 rows=100 n=576 k=1152 m=900",
        "fp4_masked groups=32 rows=4 n=1024 k=2048 b_layout=checkpoint",
        "fp4_masked groups=8 rows=64 n=2112 k=1152 a_scale=ue8m0",
        "fp8_k_grouped groups=4 m=520 n=1096 k=4096 c=1",
        "fp8_k_grouped groups=8 m=128 n=256 k=640 c=0",
        "fp8_k_grouped groups=5 m=528 n=1104 k=2000 c=1",
        "fp8_k_grouped groups=5 m=133 n=264 k=1001 c=1",
        "bf16_k_grouped groups=5 m=136 n=264 k=1001 c=1",
        "bf16_k_grouped groups=4 m=520 n=1096 k=4096 c=1",
        "bf16_k_grouped groups=8 m=128 n=256 k=640 c=0",
        "fp8_dense m=7 n=2112 k=7168 a_scale=token b_scale=channel bias=bf16",
        "fp8_dense m=700 n=1096 k=1152 a_scale=tensor b_scale=tensor out=fp16",
        "fp8_dense m=133 n=584 k=1152 b_scale=channel alpha=0.03 activation=gelu c=1",
        "bf16_dense m=7 n=584 k=1000 type=fp16 out=fp16 alpha=0.03 bias=fp16 activation=silu",
        "bf16_dense m=700 n=1096 k=520 type=fp16 b_major=mn bias=fp32 activation=relu",
        "bmk_bnk_mn s=129 m=128 n=384 k=128 type=fp16 alpha=0.01 bias=fp32 activation=gelu_tanh",
        "bhr_hdr_bhd b=20 h=8 r=1024 d=256 type=fp8 a_scale=token b_scale=tensor bias=bf16",
        "fp8_contiguous groups=8 rows=100 n=576 k=1152 a_scale=token b_scale=channel bias=bf16",
        "fp8_masked groups=32 rows=4 n=1024 k=2048 a_scale=tensor b_scale=tensor alpha=0.03 activation=relu2",
        "bf16_masked groups=8 rows=64 n=576 k=520 type=fp16 out=fp16 bias=fp16",
        "fp4_masked groups=8 rows=64 n=2112 k=1152 a_scale=token bias=bf16",
        "fp8_k_grouped groups=5 m=133 n=264 k=1001 c=1 alpha=-2 bias=fp32",
        "quant_dense weights=mxfp4 acts=bf16 m=1 n=2880 k=2880 bias=bf16",
        "quant_dense weights=mxfp4 acts=fp16 m=133 n=584 k=1184 out=fp16",
        "quant_dense weights=nvfp4 acts=bf16 m=700 n=1096 k=1152",
        "quant_dense weights=int4 acts=bf16 m=16 n=2112 k=7168",
        "quant_dense weights=int4_g64_fp16 acts=fp16 m=40 n=584 k=1184 zero_point=1 out=fp16",
        "quant_dense weights=e4m3_channel acts=bf16 m=7 n=584 k=1168",
        "quant_dense weights=int4_fp16 acts=bf16 m=20 n=584 k=1152 zero_point=1",
        "quant_dense weights=int4 acts=e4m3 m=7 n=2112 k=7168",
        "quant_dense weights=mxfp8 acts=bf16 m=133 n=584 k=1184",
        "quant_contiguous weights=int4 acts=e4m3 groups=8 rows=256 n=1096 k=1152 layout=ids",
        "quant_dense weights=mxfp8 acts=e4m3 m=7 n=2112 k=2880",
        "quant_dense weights=mxfp8 acts=e4m3 m=700 n=1096 k=1168",
        "quant_dense weights=e4m3_block32 acts=e4m3 m=133 n=584 k=1168 a_scale=ue8m0",
        "quant_masked weights=e4m3_block32 acts=e4m3 groups=32 rows=4 n=1024 k=2048",
        "quant_contiguous weights=e4m3_block64 acts=e4m3 groups=8 rows=256 n=1440 k=704",
        "quant_masked weights=nvfp4 acts=fp16 groups=32 rows=4 n=1024 k=2048",
        "quant_masked weights=int4_g32 acts=bf16 groups=8 rows=64 n=576 k=1152",
        "quant_contiguous weights=mxfp4 acts=bf16 groups=8 rows=256 n=1440 k=2880",
        "quant_contiguous weights=e4m3_block acts=fp16 groups=8 rows=40 n=576 k=1152",
    };
    for (int i = 0; i < COUNT_OF(cases); ++i)
        text_printf(lines, "%s\n", cases[i]);
}
