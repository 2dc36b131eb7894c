/* An engine that finds dgjit with dlopen, runs an FP8 GEMM and checks it. Usage: engine [PATH OF libdgjit.so] */
#include "gpu_memory.h"

#include <dgjit/gemm.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 16, N = 512, K = 1024, BLOCK = 128, K_BLOCKS = K / BLOCK, N_BLOCKS = N / BLOCK };

#define DGJIT_FUNCTIONS(X)                                                                                             \
    X(dg_abi_version)                                                                                                  \
    X(dg_last_error) X(dg_context_create) X(dg_context_destroy) X(dg_prepare) X(dg_workspace_size) X(dg_gemm)

#define DECLARE(name) __typeof__(name) *(name);
static struct { DGJIT_FUNCTIONS(DECLARE) } api;

static uint8_t a[M][K], b[N][K];
static float a_scale[K_BLOCKS][M], b_scale[N_BLOCKS][K_BLOCKS], d[M][N];

static void load_dgjit(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        fprintf(stderr, "%s\nusage: engine [PATH OF libdgjit.so]\n", dlerror());
        exit(EXIT_FAILURE);
    }
#define LOOK_UP(name) api.name = require_symbol(library, #name);
    DGJIT_FUNCTIONS(LOOK_UP)
    if (api.dg_abi_version() < DG_ABI_VERSION) {
        fprintf(stderr, "%s is older than this program's headers\n", path);
        exit(EXIT_FAILURE);
    }
}

static void check(dg_status status) {
    if (status == DG_OK)
        return;
    /* On DG_UNSUPPORTED an engine would fall back to another kernel. */
    fprintf(stderr, "%s\n", api.dg_last_error());
    exit(status == DG_UNSUPPORTED ? EXIT_NO_GPU : EXIT_FAILURE);
}

/* Either sign, and a size from 1/2 to 2. */
static uint8_t random_e4m3(void) {
    return (uint8_t)(0x30 | (rand() & 0x8F));
}

/* For normal numbers. */
static double e4m3_value(uint8_t code) {
    return ldexp(code & 0x80 ? -1 : 1, (code >> 3 & 15) - 7) * (1 + (code & 7) / 8.0);
}

static void make_inputs(void) {
    for (int k = 0; k < K; k++) {
        for (int m = 0; m < M; m++) {
            a[m][k] = random_e4m3();
            a_scale[k / BLOCK][m] = (float)(1 + rand() % 100) / 64;
        }
        for (int n = 0; n < N; n++) {
            b[n][k] = random_e4m3();
            b_scale[n / BLOCK][k / BLOCK] = (float)(1 + rand() % 100) / 64;
        }
    }
}

static double relative_error(void) {
    double error = 0;
    double size = 0;
    for (int m = 0; m < M; m++)
        for (int n = 0; n < N; n++) {
            double sum = 0;
            for (int k = 0; k < K; k++)
                sum +=
                    e4m3_value(a[m][k]) * a_scale[k / BLOCK][m] * e4m3_value(b[n][k]) * b_scale[n / BLOCK][k / BLOCK];
            error += (d[m][n] - sum) * (d[m][n] - sum);
            size += sum * sum;
        }
    return sqrt(error / size);
}

int main(int argc, char **argv) {
    load_dgjit(argc > 1 ? argv[1] : "libdgjit.so.1");
    if (!gpu_start()) {
        puts("dgjit loaded, but there is no GPU to run the GEMM on");
        return EXIT_NO_GPU;
    }
    make_inputs();
    const dg_gemm_args args = {
        .size = sizeof args,
        .a = {gpu_buffer(a, sizeof a), DG_E4M3, 2, {M, K}, {K, 1}},
        .a_scale = {gpu_buffer(a_scale, sizeof a_scale), DG_FP32, 2, {M, K_BLOCKS}, {1, M}},
        .b = {gpu_buffer(b, sizeof b), DG_E4M3, 2, {N, K}, {K, 1}},
        .b_scale = {gpu_buffer(b_scale, sizeof b_scale), DG_FP32, 2, {N_BLOCKS, K_BLOCKS}, {K_BLOCKS, 1}},
        .d = {gpu_buffer(NULL, sizeof d), DG_FP32, 2, {M, N}, {N, 1}},
    };

    /* At start-up: after this, no call with 1 to M rows compiles. */
    dg_context *context = NULL;
    check(api.dg_context_create(NULL, &context));
    check(api.dg_prepare(context, DG_FN_GEMM, &args, 1, M));

    dg_queue queue = {.size = sizeof queue};
    check(api.dg_workspace_size(context, DG_FN_GEMM, &args, &queue, &queue.workspace_bytes));
    if (queue.workspace_bytes > 0)
        queue.workspace = gpu_buffer(NULL, queue.workspace_bytes);
    check(api.dg_gemm(context, &args, &queue));
    gpu_read(d, args.d.data, sizeof d);
    api.dg_context_destroy(context);

    const double error = relative_error();
    const bool right = error < 1e-3;
    printf("FP8 GEMM %d x %d x %d: %s, relative error %.1e\n", M, N, K, right ? "right" : "WRONG", error);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
