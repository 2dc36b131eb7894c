/* Grouped GEMMs on awkward, changing and broken layouts, and a seeded sweep of random calls. */
#include "gpu/support/gemm_test.h"
#include "harness/graph.h"

#include <stdio.h>
#include <string.h>

enum { MAX_GROUPS = 70, BLOCKS = 8, BLOCK_ROWS = 128 };

static uint64_t random_state;

static int below(int limit) {
    return (int)random_below(&random_state, limit);
}

/* As often tiny as large. */
static int random_size(int limit) {
    return 1 + below(1 + (limit - 1) / (1 << below(6)));
}

static void set_random_groups(op_trial *trial) {
    const gemm_problem *problem = as_gemm(&trial->call.problem);
    int32_t sizes[MAX_GROUPS];
    static const int k_units[] = {1, 16, GEMM_SCALE_BLOCK};
    const int k_unit = k_units[below(COUNT_OF(k_units))];
    int k_left = (int)problem->k;
    for (int group = 0; group < problem->batches; ++group) {
        if (problem->kind == GEMM_ALONG_K) {
            sizes[group] = k_unit * below((int)min64(k_left, 512) / k_unit + 1);
            k_left -= sizes[group];
        } else {
            sizes[group] = below(4) == 0 ? 0 : random_size(3 * (int)problem->group_rows);
        }
    }
    gemm_set_group_sizes(trial, sizes);
}

static void masked_counts_are_clamped(void **state) {
    (void)state;
    static const int maxima[] = {1, 8, 16, 63, 65};
    for (int i = 0; i < COUNT_OF(maxima); ++i) {
        const int max = maxima[i];
        const int32_t counts[] = {0, max, -1, max + 1, 1, INT32_MAX, INT32_MIN, max / 2};
        char calls[200];
        snprintf(calls, sizeof calls,
                 "fp8_masked groups=8 rows=1 n=264 k=272 max_m=%d bf16_masked groups=8 rows=1 n=264 k=136 max_m=%d",
                 max, max);
        assert_gemms_right(calls, (gemm_test){.variation.no_expected_m = true, .layout = counts, .config_step = 5});
    }
}

static void the_hint_changes_no_result(void **state) {
    (void)state;
    static const int32_t sizes[] = {700, 1, 0, 257};
    assert_gemms_right("fp8_masked groups=4 rows=1 n=584 k=272 max_m=700 "
                       "fp8_masked groups=4 rows=100000 n=584 k=272 max_m=700 "
                       "fp8_contiguous groups=4 rows=1 n=584 k=272 m=1400",
                       (gemm_test){.sizes = sizes});
}

/* Groups of 1 to 19 tiles along M, in an odd and an even count of columns. With few SMs a block takes many tiles, which
 * borrow stages in turn. */
static void tiles_pair_up_whatever_their_count(void **state) {
    (void)state;
    static const int32_t sizes[] = {100, 256, 300, 0, 641, 2400, 129};
    for (int budget = 0; budget <= 6; budget += 6)
        assert_gemms_right("fp8_contiguous groups=7 rows=300 m=4700 n=712 k=400 "
                           "bf16_masked groups=7 rows=300 max_m=2400 n=1024 k=200",
                           (gemm_test){.sizes = sizes, .sm_budget = budget, .config_step = 1});
}

static void padding_blocks_and_unknown_ids_are_skipped(void **state) {
    (void)state;
    /* An id for each block of rows. The last block of each group is partly filled. */
    static const int32_t patterns[][BLOCKS] = {{-1, -1, 0, 0, 1, 2, 2, 3},        {0, -1, 1, 1, -1, -1, 2, 3},
                                               {0, 1, 2, 3, -1, -1, -1, -1},      {-1, -1, -1, -1, -1, -1, -1, -1},
                                               {0, 4, 1, INT32_MAX, 2, -7, 3, 4}, {3, 2, 1, 0, 3, 2, 1, 0}};
    for (int i = 0; i < COUNT_OF(patterns); ++i) {
        int32_t ids[BLOCKS * BLOCK_ROWS];
        for (int row = 0; row < COUNT_OF(ids); ++row) {
            const int block = row / BLOCK_ROWS;
            const bool ends_group = block == BLOCKS - 1 || patterns[i][block + 1] != patterns[i][block];
            ids[row] = ends_group && row % BLOCK_ROWS > 18 * block ? -1 : patterns[i][block];
        }
        assert_gemms_right("fp8_contiguous groups=4 rows=100 m=1024 n=584 k=272 "
                           "fp8_contiguous groups=4 rows=100 m=1024 n=584 k=272 keep_padding=1 "
                           "bf16_contiguous groups=4 rows=100 m=1024 n=584 k=136",
                           (gemm_test){.layout = ids, .config_step = 3});
    }
}

/* Runs of 1 to `longest` times `unit` rows. A third are padding, of two different ids. */
static void draw_ids(int32_t *ids, int rows, int unit, int longest) {
    for (int row = 0; row < rows;) {
        const int id = below(6) - 1, length = unit * (1 + below(longest));
        for (const int end = (int)min64(row + length, rows); row < end; ++row)
            ids[row] = id;
    }
}

static void every_row_gets_its_own_group(void **state) {
    (void)state;
    static const int shapes[][2] = {{64, 3}, {1, 300}, {1, 20}, {1, 1}};
    int32_t ids[1100];
    random_state = 4;
    for (int i = 0; i < COUNT_OF(shapes); ++i) {
        draw_ids(ids, COUNT_OF(ids), shapes[i][0], shapes[i][1]);
        assert_gemms_right("fp8_contiguous groups=4 rows=100 m=1100 n=264 k=272 "
                           "fp8_contiguous groups=4 rows=5 m=1100 n=264 k=272 keep_padding=1 "
                           "bf16_contiguous groups=4 rows=20 m=1100 n=264 k=136 alignment=16 "
                           "fp4_contiguous groups=4 rows=100 m=1100 n=264 k=288",
                           (gemm_test){.layout = ids, .config_step = shapes[i][1] > 1 ? 3 : 0});
    }
}

static void all_padding_can_be_zeroed(void **state) {
    (void)state;
    static const int shapes[][2] = {{128, 3}, {1, 400}, {1, 20}};
    int32_t ids[2000];
    random_state = 5;
    for (int i = 0; i <= COUNT_OF(shapes); ++i) {
        /* Padding leads. In the last round there is nothing else. */
        memset(ids, 0xff, sizeof ids);
        if (i < COUNT_OF(shapes))
            draw_ids(ids + 256, COUNT_OF(ids) - 256, shapes[i][0], shapes[i][1]);
        assert_gemms_right(
            "fp8_contiguous groups=4 rows=100 m=2000 n=584 k=272 "
            "bf16_contiguous groups=4 rows=5 m=2000 n=264 k=136 "
            "fp4_contiguous groups=4 rows=100 m=2000 n=264 k=288",
            (gemm_test){.variation = {.zero_all_padding = true, .strided = i == 1}, .layout = ids, .config_step = 3});
    }
}

/* The kernel that finds runs takes 65,536 rows at a time. */
static void runs_cross_passes_over_the_ids(void **state) {
    (void)state;
    static int32_t ids[70001];
    random_state = 6;
    draw_ids(ids, COUNT_OF(ids), 1, 700);
    ids[65534] = ids[65535] = ids[65536] = 2;
    assert_gemms_right("bf16_contiguous groups=4 rows=300 m=65536 n=64 k=64 "
                       "bf16_contiguous groups=4 rows=300 m=70001 n=64 k=64",
                       (gemm_test){.layout = ids});
}

static void slices_of_any_size_are_summed_whole(void **state) {
    (void)state;
    /* With M = 136, E4M3 slices that follow an odd size are unaligned whatever their own. */
    static const int32_t sizes[][6] = {
        {16, 144, 0, 368, 128, 48}, {64, 192, 64, 100, 28, 128}, {1, 128, 15, 0, 257, 299}, {128, 5, 256, 3, -9, 9999}};
    for (int i = 0; i < COUNT_OF(sizes); ++i)
        assert_gemms_right(
            "fp8_k_grouped groups=6 m=136 n=264 k=709 c=1  fp8_k_grouped groups=6 m=5 n=72 k=704 "
            "bf16_k_grouped groups=6 m=136 n=264 k=709 c=1",
            (gemm_test){.variation = {.strided = i & 1, .flip_a_scale = i & 2, .c = (c_placement)(i % 2)},
                        .layout = sizes[i],
                        .config_step = 3});
    /* More groups than a warp has lanes, and more tiles than there are blocks. */
    assert_gemms_right("fp8_k_grouped groups=70 m=144 n=272 k=4999 c=1  fp8_k_grouped groups=70 m=144 n=272 k=4992 "
                       "fp8_k_grouped groups=70 m=144 n=272 k=5008  bf16_k_grouped groups=70 m=144 n=272 k=4999",
                       (gemm_test){.sm_budget = 5});
}

static void every_alignment(void **state) {
    (void)state;
    static const int32_t sizes[] = {1, 0, 16, 17, 300, 0};
    for (int alignment = 16; alignment <= 256; alignment += 16) {
        char calls[300];
        snprintf(calls, sizeof calls,
                 "fp8_contiguous groups=6 rows=50 m=%d n=264 k=272 alignment=%d "
                 "bf16_contiguous groups=6 rows=50 m=1300 n=264 k=136 alignment=%d layout=prefix_sums",
                 1300 / alignment * alignment, alignment, alignment);
        assert_gemms_right(calls, (gemm_test){.sizes = sizes});
    }
}

static void empty_groups(void **state) {
    (void)state;
    static const int32_t none[MAX_GROUPS] = {0}, one[MAX_GROUPS] = {[3] = 256};
    assert_gemms_right(GROUPED_CALLS, (gemm_test){.sizes = none});
    assert_gemms_right(GROUPED_CALLS, (gemm_test){.sizes = one});
}

static void broken_layouts_cause_no_stray_write(void **state) {
    (void)state;
    static const int32_t layouts[][5] = {{100, 50, 400, 20, 600},
                                         {-5, 128, INT32_MIN, 256, 300},
                                         {128, 256, 100000, 384, 512},
                                         {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX},
                                         {INT32_MAX - 127, INT32_MAX - 127, 256, 128, 128}};
    for (int i = 0; i < COUNT_OF(layouts); ++i)
        assert_gemms_right("fp8_contiguous groups=5 rows=100 m=650 n=264 k=272 layout=prefix_sums "
                           "fp8_contiguous groups=4 rows=100 m=650 n=264 k=272 layout=offsets "
                           "fp8_k_grouped groups=5 m=136 n=264 k=640 c=1  bf16_k_grouped groups=5 m=136 n=264 k=640",
                           (gemm_test){.variation.strided = true, .layout = layouts[i]});
}

static void padding_changes_no_bit(void **state) {
    (void)state;
    static const char *const calls[] = {
        "fp8_contiguous groups=5 rows=150 n=584 k=656", "bf16_contiguous groups=5 rows=150 n=584 k=328",
        "fp8_contiguous groups=5 rows=20 n=584 k=656 layout=prefix_sums alignment=16",
        "fp8_masked groups=5 rows=9 n=584 k=656", "fp8_masked groups=5 rows=150 n=584 k=656"};
    static char outputs[2][2 << 20];
    for (int i = 0; i < COUNT_OF(calls); ++i) {
        for (int finite = 0; finite < 2; ++finite) {
            op_trial trial;
            start_gemm(&trial, calls[i], &(gemm_variation){.finite_padding = finite});
            assert_trial_right(&trial, NULL);
            const memory_range d = gemm_buffer_of(&trial, GEMM_D);
            assert_true(d.bytes <= sizeof outputs[finite]);
            gpu_download(trial.gpu, outputs[finite], d.start, d.bytes);
        }
        assert_true(memcmp(outputs[0], outputs[1], sizeof outputs[0]) == 0);
    }
}

static bool replays_follow_the_groups(op_trial *trial, const op_config *config) {
    trial_call call = {trial, config};
    const trial_peer launcher = peer_of(&call);
    call_graph graph;
    if (!is_ok(graph_capture(trial->gpu, &launcher, 1, 1, &graph)))
        return false;
    bool right = true;
    for (int replay = 0; replay < 6 && right; ++replay) {
        set_random_groups(trial);
        trial->workload->reset(trial);
        right = is_ok(graph_launch(trial->gpu, &graph)) && outputs_are_right(trial);
    }
    graph_destroy(trial->gpu, &graph);
    return right;
}

static void groups_change_between_replays(void **state) {
    (void)state;
    random_state = 2;
    assert_gemms_right(GROUPED_CALLS, (gemm_test){.scenario = replays_follow_the_groups});
}

/* Each random number has a statement of its own, since C leaves the order of arguments open. */
static void add_random_call(text *calls) {
    static const char *const layouts[] = {"ids", "prefix_sums", "offsets"};
    const int kind = below(6);
    const bool fp8 = below(3), fp4 = fp8 && (kind == 0 || kind == 3 || kind == 4) && below(2);
    const char *type = fp4 ? "fp4" : fp8 ? "fp8" : "bf16", *out = below(4) ? "bf16" : "fp32";
    const int m = random_size(1500), n = 8 * random_size(300), k = (fp4 ? 32 : fp8 ? 16 : 8) * random_size(200);
    const int groups = random_size(MAX_GROUPS), rows = random_size(300), c = below(2);
    const int layout = below(3), alignment = 16 * random_size(16);
    switch (kind) {
    case 0:
        text_printf(calls, "%s_dense m=%d n=%d k=%d out=%s c=%d ", type, m, n, k, out, c);
        break;
    case 1:
        text_printf(calls, "bmk_bnk_mn s=%d m=%d n=%d k=%d out=%s c=%d ", groups, rows, n, k, out, c);
        break;
    case 2:
        text_printf(calls, "bhr_hdr_bhd b=%d h=%d r=%d d=%d type=%s ", rows, groups, k, n, type);
        break;
    case 3:
        text_printf(calls, "%s_contiguous groups=%d rows=%d n=%d k=%d layout=%s alignment=%d keep_padding=%d ", type,
                    groups, rows, n, k, layouts[layout], alignment, c);
        break;
    case 4:
        text_printf(calls, "%s_masked groups=%d rows=%d n=%d k=%d max_m=%d ", type, groups, rows, n, k, m);
        break;
    default:
        text_printf(calls, "%s_k_grouped groups=%d m=%d n=%d k=%d c=%d ", type, groups, rows, n, m, c);
    }
}

static bool runs_right_on_random_groups(op_trial *trial, const op_config *config) {
    if (trial->function == DG_FN_GROUPED_GEMM)
        set_random_groups(trial);
    return gemm_runs_right(trial, config);
}

static void random_calls(void **state) {
    (void)state;
    static text calls;
    random_state = 3;
    for (int round = 0; round < 8; ++round) {
        text_free(&calls);
        for (int i = 0; i < 40; ++i)
            add_random_call(&calls);
        const gemm_variation variation = {
            .strided = round & 1, .flip_a_scale = round & 2, .flip_b_scale = round & 4, .c = (c_placement)(round % 3)};
        assert_gemms_right(text_string(&calls), (gemm_test){.variation = variation,
                                                            .sm_budget = round < 6 ? 0 : 1 + below(131),
                                                            .scenario = runs_right_on_random_groups});
    }
    text_free(&calls);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(masked_counts_are_clamped),
    cmocka_unit_test(the_hint_changes_no_result),
    cmocka_unit_test(tiles_pair_up_whatever_their_count),
    cmocka_unit_test(padding_blocks_and_unknown_ids_are_skipped),
    cmocka_unit_test(every_row_gets_its_own_group),
    cmocka_unit_test(all_padding_can_be_zeroed),
    cmocka_unit_test(runs_cross_passes_over_the_ids),
    cmocka_unit_test(slices_of_any_size_are_summed_whole),
    cmocka_unit_test(every_alignment),
    cmocka_unit_test(empty_groups),
    cmocka_unit_test(padding_changes_no_bit),
    cmocka_unit_test(groups_change_between_replays),
    cmocka_unit_test(random_calls),
    cmocka_unit_test(broken_layouts_cause_no_stray_write),
};
GPU_TEST_MAIN(tests)
