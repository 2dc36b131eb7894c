/* An expert layer across processes, one for each rank. Ranks take the GPUs in turn, so one GPU serves too.
 * Usage: mega_moe [RANKS] */
#include "gpu_memory.h"

#include <dgjit/moe.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TOKENS = 40, TOPK = 2, LOCAL_EXPERTS = 4, H = 256, I = H, BLOCK = 128, E4M3_ONE = 0x38, BOARD_BYTES = 1 << 16 };

/* Memory that all ranks share. An engine would gather through MPI, NCCL or its own sockets. */
static struct {
    pthread_barrier_t barrier;
    char bytes[BOARD_BYTES];
} * board;
static int ranks, rank;

static int all_gather(void *user, const void *mine, void *all, uint64_t bytes) {
    (void)user;
    if (bytes * ranks > BOARD_BYTES)
        return 1;
    memcpy(board->bytes + rank * bytes, mine, bytes);
    pthread_barrier_wait(&board->barrier);
    memcpy(all, board->bytes, ranks * bytes);
    pthread_barrier_wait(&board->barrier);
    return 0;
}

static void check(dg_status status) {
    if (status == DG_OK)
        return;
    fprintf(stderr, "rank %d: %s\n", rank, dg_last_error());
    exit(status == DG_UNSUPPORTED ? EXIT_NO_GPU : EXIT_FAILURE);
}

static dg_tensor gpu_matrices(const void *host, int32_t dtype, size_t element_bytes, int64_t count, int64_t rows,
                              int64_t columns) {
    void *data = gpu_buffer(host, (size_t)(count * rows * columns) * element_bytes);
    return (dg_tensor){data, dtype, 3, {count, rows, columns}, {rows * columns, columns, 1}};
}

/* Identity matrices, whose last is scaled: expert e computes (e + 1) silu(x) x. */
static void make_weights(dg_mega_moe_args *args) {
    static uint8_t l1[LOCAL_EXPERTS][2 * I][H], l2[LOCAL_EXPERTS][H][I];
    static float l1_scales[LOCAL_EXPERTS][2 * I / BLOCK][H / BLOCK], l2_scales[LOCAL_EXPERTS][H / BLOCK][I / BLOCK];
    for (int expert = 0; expert < LOCAL_EXPERTS; expert++)
        for (int i = 0; i < H; i++) {
            l1[expert][i][i] = l1[expert][I + i][i] = l2[expert][i][i] = E4M3_ONE;
            l1_scales[expert][i / BLOCK][i / BLOCK] = l1_scales[expert][(I + i) / BLOCK][i / BLOCK] = 1;
            l2_scales[expert][i / BLOCK][i / BLOCK] = (float)(rank * LOCAL_EXPERTS + expert + 1);
        }
    args->l1_weights = gpu_matrices(l1, DG_E4M3, 1, LOCAL_EXPERTS, 2L * I, H);
    args->l1_scales = gpu_matrices(l1_scales, DG_FP32, 4, LOCAL_EXPERTS, 2L * I / BLOCK, H / BLOCK);
    args->l2_weights = gpu_matrices(l2, DG_E4M3, 1, LOCAL_EXPERTS, H, I);
    args->l2_scales = gpu_matrices(l2_scales, DG_FP32, 4, LOCAL_EXPERTS, H / BLOCK, I / BLOCK);
}

static float x[TOKENS][H], weights[TOKENS][TOPK];
static int32_t ids[TOKENS][TOPK];

static void load_tokens(dg_context *context, const dg_mega_moe_args *layer) {
    srand((unsigned)rank + 1);
    for (int token = 0; token < TOKENS; token++) {
        for (int i = 0; i < H; i++)
            x[token][i] = (float)(rand() % 401 - 200) / 100;
        for (int slot = 0; slot < TOPK; slot++) {
            ids[token][slot] = rand() % layer->shape.experts;
            weights[token][slot] = (float)(1 + rand() % 8) / 8;
        }
    }
    const dg_moe_load_tokens_args args = {
        .size = sizeof args,
        .shape = layer->shape,
        .buffer = layer->buffers[rank],
        .x = {gpu_buffer(x, sizeof x), DG_FP32, 2, {TOKENS, H}, {H, 1}},
        .topk_idx = {gpu_buffer(ids, sizeof ids), DG_INT32, 2, {TOKENS, TOPK}, {TOPK, 1}},
        .topk_weights = {gpu_buffer(weights, sizeof weights), DG_FP32, 2, {TOKENS, TOPK}, {TOPK, 1}}};
    check(dg_moe_load_tokens(context, &args, NULL));
}

static double relative_error(const void *gpu_y) {
    static uint16_t y[TOKENS][H];
    gpu_read(y, gpu_y, sizeof y);
    double errors = 0, sizes = 0;
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < H; i++) {
            const double in = x[token][i];
            double expected = 0;
            for (int slot = 0; slot < TOPK; slot++)
                expected += (ids[token][slot] + 1) * in * in / (1 + exp(-in)) * weights[token][slot];
            float value;
            memcpy(&value, &(uint32_t){(uint32_t)y[token][i] << 16}, sizeof value);
            errors += (value - expected) * (value - expected);
            sizes += expected * expected;
        }
    return sqrt(errors / sizes);
}

static int run_rank(void) {
    if (!gpu_start_on(rank))
        return EXIT_NO_GPU;
    dg_context *context = NULL;
    dg_moe_group *group = NULL;
    dg_mega_moe_args args = {.size = sizeof args,
                             .shape = {ranks, ranks * LOCAL_EXPERTS, TOKENS, TOPK, H, I, DG_E4M3},
                             .rank = rank,
                             .y = {gpu_buffer(NULL, 2UL * TOKENS * H), DG_BF16, 2, {TOKENS, H}, {H, 1}},
                             .timeout_ms = 60 * 1000};
    make_weights(&args);
    check(dg_context_create(NULL, &context));
    /* Before the ranks meet, so that none waits on the GPU for another's compiler. */
    check(dg_prepare(context, DG_FN_MEGA_MOE, &args, TOKENS, TOKENS));
    check(dg_moe_group_create(context, &args.shape, rank, all_gather, NULL, &group));
    args.buffers = dg_moe_group_buffers(group);

    load_tokens(context, &args);
    check(dg_mega_moe(context, &args, NULL));
    check(dg_moe_check(context, args.buffers[rank], NULL, NULL));

    const double error = relative_error(args.y.data);
    printf("rank %d of %d: off by %.1f%% from unquantized arithmetic\n", rank, ranks, 100 * error);
    dg_moe_group_destroy(group, all_gather, NULL);
    dg_context_destroy(context);
    return error < 0.1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Once one rank has failed, the others might wait for it forever. */
static int wait_for_ranks(pid_t *children) {
    for (int status = 0, left = ranks; left > 0; left--) {
        const pid_t ended = wait(&status);
        for (int i = 0; i < ranks; i++)
            if (children[i] == ended)
                children[i] = 0;
            else if (status != 0 && children[i] > 0)
                kill(children[i], SIGKILL);
        if (status != 0 || ended < 0)
            return ended > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

int main(int count, char **arguments) {
    ranks = count > 1 ? (int)strtol(arguments[1], NULL, 10) : 2;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (count > 2 || ranks < 1 || ranks > DG_MOE_MAX_RANKS || board == MAP_FAILED) {
        fprintf(stderr, "usage: mega_moe [RANKS, from 1 to %d]\n", DG_MOE_MAX_RANKS);
        return EXIT_FAILURE;
    }
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)ranks);

    /* CUDA does not survive a fork, so only the children start it. */
    pid_t children[DG_MOE_MAX_RANKS] = {0};
    for (rank = 0; rank < ranks; rank++) {
        children[rank] = fork();
        if (children[rank] == 0)
            return run_rank();
        if (children[rank] < 0) {
            perror("fork");
            while (rank-- > 0)
                kill(children[rank], SIGKILL);
            return EXIT_FAILURE;
        }
    }
    return wait_for_ranks(children);
}
