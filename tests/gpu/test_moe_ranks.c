/* Mega MoE across ranks that share one GPU, and what happens when one of them fails. */
#include "base/clock.h"
#include "gpu/support/moe_test.h"
#include "support/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SMALL_LAYER "experts=8 topk=3 hidden=768 inter=1408"

static void assert_ranks_agree(moe_layer *layer, int ranks, const int64_t *tokens) {
    static const moe_routing routings[] = {ROUTING_ROUGH, ROUTING_ONE_EXPERT, ROUTING_DISTINCT};
    rank_team team;
    team_create(&team, layer, ranks, tokens);
    for (int i = 0; i < COUNT_OF(routings); i++) {
        moe_layer_reroute(layer, routings[i]);
        const void *expected = run_on_one_rank(layer);
        team_run(&team);
        assert_team_right(&team, expected);
    }
}

static void two_ranks_equal_one(void **state) {
    (void)state;
    moe_layer layer;
    make_layer(&layer, "moe_fp8 tokens=700 experts=8 topk=3 hidden=3072 inter=768");
    assert_ranks_agree(&layer, 2, (int64_t[]){350, 350});
    make_layer(&layer, "moe_fp4 tokens=37 " SMALL_LAYER);
    assert_ranks_agree(&layer, 2, (int64_t[]){0, 37});
    make_layer(&layer, "moe_fp4 tokens=37 experts=8 topk=3 hidden=4288 inter=360");
    assert_ranks_agree(&layer, 2, (int64_t[]){20, 17});
}

static void four_ranks_equal_one(void **state) {
    (void)state;
    moe_layer layer;
    make_layer(&layer, "moe_fp4 tokens=544 experts=48 topk=6 hidden=1408 inter=3072 limit=2");
    assert_ranks_agree(&layer, 4, (int64_t[]){500, 0, 1, 43});
    /* Every row of one pool is in use when all go to one expert. */
    make_layer(&layer, "moe_fp8 tokens=512 experts=4 topk=2 hidden=768 inter=1408");
    assert_ranks_agree(&layer, 4, (int64_t[]){128, 128, 128, 128});
}

enum { REPLAYS = 1000, REPLAY_TOKENS = 61, SHIFTS = 40 };

static CUgraphExec capture(const rank_team *team, int rank) {
    gpu_rig *gpu = test_gpu();
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    assert_true(GPU_CALL(gpu, cuStreamBeginCapture, team->queues[rank].stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    team_launch(team, rank);
    assert_true(GPU_CALL(gpu, cuStreamEndCapture, team->queues[rank].stream, &graph));
    assert_true(GPU_CALL(gpu, cuGraphInstantiateWithFlags, &executable, graph, 0));
    assert_true(GPU_CALL(gpu, cuGraphDestroy, graph));
    return executable;
}

static void copy_for(const rank_team *team, int rank, char *to, const void *from, int64_t row_bytes) {
    const size_t bytes = (size_t)(team->args[rank].y.shape[0] * row_bytes);
    if (bytes > 0)
        (void)GPU_CALL(test_gpu(), cuMemcpyAsync, device_address(to), device_address(from), bytes,
                       team->queues[rank].stream);
}

/* Each replay gets other tokens and ids, with no wait in between. Returns the results of all. */
static const char *replay(moe_layer *layer, int ranks, const int64_t *tokens, const int64_t *ids) {
    gpu_rig *gpu = test_gpu();
    const int64_t hidden = layer->problem.shape.hidden, topk = layer->problem.shape.topk;
    char *results = gpu_alloc(gpu, REPLAYS * y_bytes(layer, REPLAY_TOKENS));
    rank_team team;
    team_create(&team, layer, ranks, tokens);
    team_load(&team);
    const MoeLayout layout = moe_lay_out(&team.shape);
    CUgraphExec graphs[TEAM_MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        graphs[rank] = capture(&team, rank);
    for (int64_t turn = 0; turn < REPLAYS; turn++) {
        for (int rank = 0; rank < ranks; rank++) {
            char *buffer = team.buffers[rank];
            const int64_t first = team.first_token[rank];
            copy_for(&team, rank, buffer + layout.x, layer->x + (first + turn % SHIFTS) * hidden, hidden);
            copy_for(&team, rank, buffer + layout.topk_idx, ids + (turn * REPLAY_TOKENS + first) * topk, 8 * topk);
        }
        for (int rank = 0; rank < ranks; rank++)
            (void)GPU_CALL(gpu, cuGraphLaunch, graphs[rank], team.queues[rank].stream);
        for (int rank = 0; rank < ranks; rank++)
            copy_for(&team, rank, results + y_bytes(layer, turn * REPLAY_TOKENS + team.first_token[rank]),
                     team.args[rank].y.data, 2 * hidden);
    }
    for (int rank = 0; rank < ranks; rank++) {
        assert_true(is_ok(team_check(&team, rank, NULL)));
        assert_true(GPU_CALL(gpu, cuGraphExecDestroy, graphs[rank]));
    }
    return results;
}

static void assert_replays_agree(const char *name, int ranks, const int64_t *tokens) {
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "%s tokens=%d " SMALL_LAYER, name, REPLAY_TOKENS + SHIFTS);
    const int64_t turn_ids = REPLAY_TOKENS * layer.problem.shape.topk;
    const size_t bytes = REPLAYS * (size_t)turn_ids * sizeof(int64_t);
    int64_t *host_ids = gpu_alloc_host(gpu, bytes), *ids = gpu_alloc(gpu, bytes);
    for (int turn = 0; turn < REPLAYS; turn++)
        moe_layer_draw_ids(&layer, turn % 7 == 3 ? ROUTING_ONE_EXPERT : ROUTING_ROUGH, REPLAY_TOKENS,
                           host_ids + turn * turn_ids);
    /* A late turn repeats what the reference has passed. */
    const int64_t known_turn = REPLAYS - SHIFTS;
    memcpy(host_ids + known_turn * turn_ids, layer.host_ids, (size_t)turn_ids * sizeof(int64_t));
    gpu_upload(gpu, ids, host_ids, bytes);
    const char *alone = replay(&layer, 1, (int64_t[]){REPLAY_TOKENS}, ids);
    assert_same_bytes(alone + y_bytes(&layer, known_turn * REPLAY_TOKENS), run_on_one_rank(&layer),
                      y_bytes(&layer, REPLAY_TOKENS));
    assert_same_bytes(replay(&layer, ranks, tokens, ids), alone, REPLAYS * y_bytes(&layer, REPLAY_TOKENS));
}

static void replays_on_two_ranks(void **state) {
    (void)state;
    assert_replays_agree("moe_fp8", 2, (int64_t[]){1, 60});
}

static void replays_on_four_ranks(void **state) {
    (void)state;
    assert_replays_agree("moe_fp4", 4, (int64_t[]){30, 0, 3, 28});
}

/* With PDL and nothing between them, calls overlap the most. */
static void replays_without_a_graph(void **state) {
    (void)state;
    moe_layer layer;
    make_layer(&layer, "moe_fp4 tokens=61 " SMALL_LAYER);
    const void *expected = run_on_one_rank(&layer);
    rank_team team;
    team_create(&team, &layer, 4, (int64_t[]){30, 0, 3, 28});
    team_load(&team);
    for (int call = 0; call < 4 * REPLAYS; call++)
        team_launch(&team, call % 4);
    for (int rank = 0; rank < 4; rank++)
        assert_true(is_ok(team_check(&team, rank, NULL)));
    assert_same_bytes(team.y, expected, y_bytes(&layer, layer.tokens));
    trial_verdict verdict = {0};
    moe_layer_judge_counts(&layer, team.received, REPLAYS, &verdict);
    assert_false(verdict.wrong);
}

/* Rank 0 has 60 tokens and rank 1 has one. Returns their right results. */
static const void *make_two_ranks(rank_team *team) {
    static moe_layer layer;
    make_layer(&layer, "moe_fp8 tokens=61 " SMALL_LAYER);
    team_create(team, &layer, 2, (int64_t[]){60, 1});
    return run_on_one_rank(&layer);
}

static void assert_all_nan(const rank_team *team, int rank) {
    const dg_tensor *y = &team->args[rank].y;
    const size_t bytes = y_bytes(team->layer, y->shape[0]);
    uint16_t *values = gpu_alloc_host(test_gpu(), bytes);
    gpu_download(test_gpu(), values, y->data, bytes);
    assert_true(bytes > 0);
    for (size_t i = 0; i < bytes / 2; i++)
        assert_int_equal(values[i], 0x7FFF);
}

static void assert_reset_heals(rank_team *team, const void *expected) {
    for (int rank = 0; rank < team->shape.ranks; rank++) {
        assert_ok(dg_moe_reset(gpu_context(test_gpu()), team->buffers[rank], &team->queues[rank]));
        team->args[rank].timeout_ms = TEAM_TIMEOUT_MS;
    }
    team_run(team);
    assert_team_right(team, expected);
}

static void failure_of_a_rank_that_comes_too_late(void **state) {
    (void)state;
    rank_team team;
    const void *expected = make_two_ranks(&team);

    team_load(&team);
    team_launch(&team, 0);
    usleep(200 * 1000);
    team_launch(&team, 1);
    assert_ok(team_check(&team, 0, NULL));
    assert_ok(team_check(&team, 1, NULL));
    assert_team_right(&team, expected);

    team.args[0].timeout_ms = 50;
    const double start = clock_seconds();
    team_launch(&team, 0);
    dg_moe_failure failure;
    assert_fails(team_check(&team, 0, &failure), DG_UNAVAILABLE, "call 2 of rank 0 failed: rank 1 did not start it");
    assert_true(clock_seconds() - start >= 0.049 && clock_seconds() - start < 5);
    assert_memory_equal(&failure, (&(dg_moe_failure){DG_MOE_RANK_ABSENT, 0, 1, 2}), sizeof failure);
    assert_all_nan(&team, 0);
    /* The latecomer learns of it, and does not wait in turn. */
    team_launch(&team, 1);
    assert_fails(team_check(&team, 1, NULL), DG_UNAVAILABLE, "call 2 of rank 0 failed");
    assert_true(clock_seconds() - start < 5);
    assert_all_nan(&team, 1);
    assert_reset_heals(&team, expected);
}

static void failure_reaches_a_host_that_does_not_ask(void **state) {
    (void)state;
    rank_team team;
    const void *expected = make_two_ranks(&team);
    team_load(&team);
    team.args[0].timeout_ms = 20;
    /* The buffer stays failed, so each call that runs is reported. The last report is left for the reset to drop. */
    for (int call = 0; call < 3; call++) {
        if (call > 0)
            assert_fails(dg_mega_moe(gpu_context(test_gpu()), &team.args[0], &team.queues[0]), DG_EARLIER_FAILURE,
                         "y is NaN on rank 0, since call 1 of rank 0 failed: rank 1 did not start it");
        team_launch(&team, 0);
        assert_true(GPU_CALL(test_gpu(), cuStreamSynchronize, team.queues[0].stream));
        assert_all_nan(&team, 0);
    }
    assert_reset_heals(&team, expected);
}

/* Rank 1 is played by the host. It has no tokens. */
static void start_alone(rank_team *team, int timeout_ms) {
    for (int rank = 0; rank < 2; rank++)
        assert_ok(dg_moe_reset(gpu_context(test_gpu()), team->buffers[rank], &team->queues[rank]));
    gpu_set_bytes(test_gpu(), (char *)team->buffers[1] + moe_lay_out(&team->shape).sent, 0,
                  4 * (size_t)team->shape.experts);
    team_load(team);
    team->args[0].timeout_ms = timeout_ms;
}

static void play_arrival(const rank_team *team, int point) {
    const uint64_t arrival = UINT64_C(1) << 32 | moe_fingerprint(&team->shape);
    gpu_upload(test_gpu(), &((MoeHeader *)team->buffers[0])->arrivals[point][1], &arrival, sizeof arrival);
}

static void failure_of_a_rank_that_stops_midway(void **state) {
    (void)state;
    rank_team team;
    const void *expected = make_two_ranks(&team);
    for (int last = BARRIER_COUNTED; last < BARRIER_COMPUTED; last++) {
        start_alone(&team, 50);
        for (int point = BARRIER_COUNTED; point <= last; point++)
            play_arrival(&team, point);
        team_launch(&team, 0);
        assert_fails(team_check(&team, 0, NULL), DG_UNAVAILABLE, "rank 1 started it, but did not finish");
        assert_all_nan(&team, 0);
    }
    assert_reset_heals(&team, expected);
}

static void failure_when_arrival_counts_are_overwritten(void **state) {
    (void)state;
    rank_team team;
    const void *expected = make_two_ranks(&team);
    start_alone(&team, 700);
    play_arrival(&team, BARRIER_COUNTED);
    team_launch(&team, 0);
    /* Once rank 0 has told rank 1 that it has routed, it waits. */
    for (uint64_t routed = 0; routed == 0; assert_ok(gpu_finish(test_gpu())))
        gpu_download(test_gpu(), &routed, &((MoeHeader *)team.buffers[1])->arrivals[BARRIER_ROUTED][0], sizeof routed);
    gpu_upload(test_gpu(), (char *)team.buffers[0] + moe_lay_out(&team.shape).counts, &(BlockCounts){.pulled = 99},
               sizeof(BlockCounts));
    play_arrival(&team, BARRIER_ROUTED);
    assert_fails(team_check(&team, 0, NULL), DG_UNAVAILABLE, "rank 0 waited longer than timeout_ms for its own blocks");
    assert_all_nan(&team, 0);
    assert_reset_heals(&team, expected);
}

static void failure_when_shapes_differ(void **state) {
    (void)state;
    rank_team team;
    const void *expected = make_two_ranks(&team);
    team_load(&team);
    team.args[1].shape.max_tokens = 1;
    const MoeLayout layout = moe_lay_out(&team.shape);
    for (int rank = 0; rank < 2; rank++)
        team_launch(&team, rank);
    for (int rank = 0; rank < 2; rank++) {
        assert_fails(team_check(&team, rank, NULL), DG_INVALID, "has another dg_moe_shape");
        assert_all_nan(&team, rank);
    }
    assert_same_bytes((char *)team.buffers[0] + layout.sources, NULL, (size_t)(layout.x - layout.sources));
    team.args[1].shape = team.args[0].shape;
    assert_reset_heals(&team, expected);
}

/* The wide tiles of many tokens take all of an SM's registers, so a block cannot share one with another kernel. */
static void an_sm_that_another_kernel_holds_is_not_needed(void **state) {
    (void)state;
    moe_layer layer;
    make_layer(&layer, "moe_fp8 tokens=2000 " SMALL_LAYER);
    const void *expected = run_on_one_rank(&layer);
    rank_team team;
    team_create(&team, &layer, 1, &layer.tokens);
    team_load(&team);
    team.args[0].timeout_ms = 100;
    gpu_spin(test_gpu(), 400e3);
    usleep(50 * 1000);
    team_launch(&team, 0);
    assert_ok(team_check(&team, 0, NULL));
    assert_team_right(&team, expected);
}

/* The second process is this program, with a socket as its standard input. */
#define SECOND_PROCESS "DG_TEST_SECOND_RANK"

typedef struct {
    int socket, rank;
} connection;

static int gather_over_socket(void *user, const void *mine, void *all, uint64_t bytes) {
    const connection *link = user;
    memcpy((char *)all + link->rank * bytes, mine, bytes);
    return send(link->socket, mine, bytes, MSG_NOSIGNAL) != (ssize_t)bytes ||
           recv(link->socket, (char *)all + !link->rank * bytes, bytes, MSG_WAITALL) != (ssize_t)bytes;
}

static pid_t start_second_process(connection *link) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child = 0;
    setenv(SECOND_PROCESS, "1", 1);
    char *const arguments[] = {"second_rank", "two_processes_equal_one_rank", NULL};
    const int refusal = posix_spawn(&child, "/proc/self/exe", &actions, NULL, arguments, environ);
    unsetenv(SECOND_PROCESS);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    assert_int_equal(refusal, 0);
    *link = (connection){ends[0], 0};
    return child;
}

static void two_processes_equal_one_rank(void **state) {
    (void)state;
    connection link = {STDIN_FILENO, 1};
    const pid_t child = getenv(SECOND_PROCESS) ? 0 : start_second_process(&link);
    gpu_rig *gpu = test_gpu();
    moe_layer layer;
    make_layer(&layer, "moe_fp4 tokens=1500 " SMALL_LAYER);
    rank_team team;
    team_create(&team, &layer, 2, (int64_t[]){1477, 23});
    dg_mega_moe_args *args = &team.args[link.rank];
    dg_moe_group *group = NULL;
    dg_moe_shape differing = args->shape;
    differing.max_tokens += link.rank;
    assert_fails(dg_moe_group_create(gpu_context(gpu), &differing, link.rank, gather_over_socket, &link, &group),
                 DG_INVALID, "has another shape");
    assert_ok(dg_moe_group_create(gpu_context(gpu), &args->shape, link.rank, gather_over_socket, &link, &group));
    memcpy(team.buffers, dg_moe_group_buffers(group), 2 * sizeof(void *));

    const dg_queue queue = {sizeof queue, DG_QUEUE_PDL, gpu_stream(gpu)};
    const int64_t first = team.first_token[link.rank], tokens = args->y.shape[0];
    for (int call = 0; call < 6; call++) {
        moe_layer_reroute(&layer, call == 2 ? ROUTING_ONE_EXPERT : ROUTING_ROUGH);
        const char *expected = run_on_one_rank(&layer);
        moe_layer_load(&layer, &team.shape, team.buffers[link.rank], first, tokens);
        assert_ok(dg_mega_moe(gpu_context(gpu), args, &queue));
        assert_ok(dg_moe_check(gpu_context(gpu), team.buffers[link.rank], &queue, NULL));
        assert_same_bytes(args->y.data, expected + y_bytes(&layer, first), y_bytes(&layer, tokens));
    }
    dg_moe_group_destroy(group, gather_over_socket, &link);
    close(link.socket);
    if (!child)
        exit(EXIT_SUCCESS); /* Before its summary, which would count as a test of its own. */
    child_expect_success(child);
}

static const struct CMUnitTest tests[] = {cmocka_unit_test(two_ranks_equal_one),
                                          cmocka_unit_test(four_ranks_equal_one),
                                          cmocka_unit_test(replays_on_two_ranks),
                                          cmocka_unit_test(replays_on_four_ranks),
                                          cmocka_unit_test(replays_without_a_graph),
                                          cmocka_unit_test(failure_of_a_rank_that_comes_too_late),
                                          cmocka_unit_test(failure_of_a_rank_that_stops_midway),
                                          cmocka_unit_test(failure_when_arrival_counts_are_overwritten),
                                          cmocka_unit_test(failure_when_shapes_differ),
                                          cmocka_unit_test(failure_reaches_a_host_that_does_not_ask),
                                          cmocka_unit_test(an_sm_that_another_kernel_holds_is_not_needed),
                                          cmocka_unit_test(two_processes_equal_one_rank)};

GPU_TEST_MAIN(tests)
