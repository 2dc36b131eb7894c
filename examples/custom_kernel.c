/* Compiles, caches and launches a template of one's own. Usage: custom_kernel transpose.cu */
#include "gpu_memory.h"

#include <dgjit/jit.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 100, COLUMNS = 200, TILE = 32 };
static const float scale = 0.5F;

static float in[ROWS][COLUMNS], out[COLUMNS][ROWS];

static void check(dg_status status) {
    if (status == DG_OK)
        return;
    fprintf(stderr, "%s\n", dg_last_error());
    exit(EXIT_FAILURE);
}

static const char *read_template(const char *path) {
    static char source[1 << 16];
    FILE *file = fopen(path, "r");
    if (file == NULL) {
        perror(path);
        exit(EXIT_FAILURE);
    }
    const bool fits = fread(source, 1, sizeof source, file) < sizeof source && !ferror(file);
    fclose(file);
    if (!fits) {
        fprintf(stderr, "%s: must be a file of under 64 KiB\n", path);
        exit(EXIT_FAILURE);
    }
    return source;
}

static void transpose(dg_context *context, dg_kernel *kernel) {
    const dg_tensor_map_args tiles = {.size = sizeof tiles,
                                      .tensor = {gpu_buffer(in, sizeof in), DG_FP32, 2, {ROWS, COLUMNS}, {COLUMNS, 1}},
                                      .box = {TILE, TILE}};
    dg_tensor_map map;
    check(dg_tensor_map_encode(context, &tiles, &map));

    void *result = gpu_buffer(NULL, sizeof out);
    const int rows = ROWS;
    const int columns = COLUMNS;
    const dg_param params[] = {
        {&map, sizeof map}, {&result, sizeof result}, {&rows, sizeof rows}, {&columns, sizeof columns}};
    const dg_launch_args launch = {.size = sizeof launch,
                                   .kernel = kernel,
                                   .grid = {(COLUMNS + TILE - 1) / TILE, (ROWS + TILE - 1) / TILE},
                                   .block = {256},
                                   .params = params,
                                   .param_count = 4};
    check(dg_launch(context, &launch, NULL));
    gpu_read(out, result, sizeof out);
}

static int run_and_check(dg_context *context, dg_kernel *kernel) {
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            in[row][column] = (float)(row * COLUMNS + column);
    transpose(context, kernel);
    int wrong = 0;
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            wrong += out[column][row] != scale * in[row][column];
    printf("transposed %d x %d: %d wrong elements\n", ROWS, COLUMNS, wrong);
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: custom_kernel transpose.cu\n", stderr);
        return 2;
    }
    const bool has_gpu = gpu_start();
    const dg_context_options options = {.size = sizeof options, .device = has_gpu ? NULL : "h100"};
    dg_context *context = NULL;
    check(dg_context_create(&options, &context));

    const dg_constant constants[] = {{.name = "TILE", .kind = DG_CONSTANT_INTEGER, .integer = TILE},
                                     {.name = "SCALE", .kind = DG_CONSTANT_REAL, .real = scale}};
    const dg_kernel_args source = {.size = sizeof source,
                                   .source = read_template(argv[1]),
                                   .entry = "transpose",
                                   .constants = constants,
                                   .constant_count = 2};
    dg_kernel *kernel = NULL;
    check(dg_kernel_get(context, &source, &kernel));

    if (!has_gpu)
        puts("there is no GPU to run the kernel on, but it is now cached for an H100");
    const int result = has_gpu ? run_and_check(context, kernel) : EXIT_NO_GPU;
    dg_context_destroy(context);
    return result;
}
