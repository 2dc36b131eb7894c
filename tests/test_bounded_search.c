/* A search that leaves out what cannot be the cheapest finds what a look at every candidate does. */
#include "base/arith.h"
#include "ops/config.h"
#include "ops/gemm/planner.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 150 };

static unsigned seed = 1;

static int below(int limit) {
    return rand_r(&seed) % limit;
}

/* Up to 2^bits, and about as often in each octave. */
static int any_size(int bits) {
    return 1 + below(2 << below(bits));
}

static device_info any_device(void) {
    device_info device = profile_named(below(4) ? "h100" : "h20");
    if (below(3) == 0) {
        device.sm_budget = 1 + below(device.sm_count);
        device.coscheduled_sms = below(3) ? 0 : 8;
    }
    return device;
}

/* Its `sink` has no filter, and so is offered every candidate. */
typedef struct {
    config_sink sink;
    config_filter filter;
    config_candidate cheapest;
    op_config sample;
    int count;
} full_search;

static void look_at(config_sink *sink, const op_config *config, double cost) {
    full_search *search = (full_search *)sink;
    if (cost < search->cheapest.cost && config_matches(config, &search->filter))
        search->cheapest = (config_candidate){*config, cost};
    if (below(++search->count) == 0)
        search->sample = *config;
}

/* Returns one of the candidates. */
static op_config expect_same_pick(const char *line, const device_info *device, config_filter filter) {
    const op_call call = parsed_call(line);
    assert_ok(op_check(&call, device));
    full_search full = {{look_at}, filter, {.cost = INFINITY}};
    call.op->candidates(&call.problem, device, &full.sink);
    config_candidate found;
    if (!config_find(&call, device, &filter, &found) || found.cost != full.cheapest.cost ||
        memcmp(&found.config, &full.cheapest.config, sizeof found.config) != 0)
        fail_test("%s on %d of %d SMs, with the filter 0x%x: the cheapest, %g, is missed", line, device->sm_budget,
                  device->sm_count, filter.given, full.cheapest.cost);
    return full.sample;
}

static void expect_same_picks(const char *line) {
    device_info device = any_device();
    device.batch_invariant = below(8) == 0 && !strstr(line, "bmk_bnk_mn"); /* Which refuses it. */
    const op_config sample = expect_same_pick(line, &device, (config_filter){0});
    expect_same_pick(line, &device, (config_filter){sample, (uint32_t)below(1 << 16)});
}

static void gemms_find_the_cheapest(void **state) {
    (void)state;
    static const char *const formats[][2] = {{"bf16", ""},
                                             {"fp8", ""},
                                             {"fp4", ""},
                                             {"quant", "weights=mxfp8 acts=e4m3"},
                                             {"quant", "weights=int4 acts=e4m3"},
                                             {"quant", "weights=nvfp4 acts=bf16"}};
    for (int round = 0; round < ROUNDS; round++) {
        const int m = any_size(14), n = 128 * any_size(8), k = 128 * any_size(7), groups = any_size(6);
        for (int i = 0; i < COUNT_OF(formats); i++) {
            expect_same_picks(scratch_format("%s_dense %s m=%d n=%d k=%d out=%s", formats[i][0], formats[i][1], m, n, k,
                                             below(4) ? "bf16" : "fp32"));
            expect_same_picks(scratch_format("%s_%s %s groups=%d rows=%d n=%d k=%d", formats[i][0],
                                             below(2) ? "masked" : "contiguous", formats[i][1], groups, any_size(10), n,
                                             k));
        }
        expect_same_picks(scratch_format("fp8_wgrad m=%d n=%d k=%d", m, n, k));
        expect_same_picks(scratch_format("bf16_k_grouped groups=%d m=%d n=%d k=%d", groups, 128 * any_size(5), n, k));
        expect_same_picks(scratch_format("bhr_hdr_bhd b=%d h=%d r=%d d=%d", m, groups, k, 128 * any_size(3)));
        expect_same_picks(scratch_format("bmk_bnk_mn s=%d m=%d n=%d k=128", m, 64 * any_size(3), 64 * any_size(3)));
    }
}

typedef struct {
    config_sink sink;
    gemm_model model;
    const char *line;
} floor_check;

static void expect_above_floor(config_sink *sink, const op_config *untyped, double cost) {
    const floor_check *check = (const floor_check *)sink;
    const gemm_config *config = (const gemm_config *)untyped;
    const gemm_floors floors = gemm_floors_for(&check->model, &config->tile);
    if (!(gemm_floor_at(&floors, config->split) <= cost))
        fail_test("%s: %d x %d in %d parts costs %g, under its floor of %g", check->line, config->tile.m,
                  config->tile.n, config->split, cost, gemm_floor_at(&floors, config->split));
}

/* A floor that is too high loses a pick only where its config is the cheapest, which a sample of calls may miss. */
static void no_config_costs_less_than_its_floor(void **state) {
    (void)state;
    static const char *const formats[][2] = {
        {"bf16", ""}, {"fp8", ""}, {"fp4", ""}, {"quant", "weights=int4 acts=bf16"}};
    for (int round = 0; round < 8 * ROUNDS; round++) {
        const char *const *format = formats[below(COUNT_OF(formats))];
        const int n = 32 * any_size(10), k = 128 * any_size(7);
        const char *line = round % 4 ? scratch_format("%s_dense %s m=%d n=%d k=%d out=%s", format[0], format[1],
                                                      any_size(14), n, k, below(4) ? "bf16" : "fp32")
                                     : scratch_format("%s_masked %s groups=%d rows=%d n=%d k=%d", format[0], format[1],
                                                      any_size(6), any_size(10), n, k);
        const op_call call = parsed_call(line);
        const device_info device = any_device();
        assert_ok(op_check(&call, &device));
        floor_check check = {{expect_above_floor}, gemm_model_for(as_gemm(&call.problem), &device), line};
        call.op->candidates(&call.problem, &device, &check.sink);
    }
}

static void layers_find_the_cheapest(void **state) {
    (void)state;
    static const char *const formats[] = {"16_bit", "fp8", "e4m3_channel", "mxfp8", "mxfp4", "nvfp4", "int4"};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        const char *weights = formats[round % COUNT_OF(formats)];
        const int m = any_size(14), n = 128 * any_size(6), k = 128 * any_size(6), experts = 8 * any_size(5);
        expect_same_picks(scratch_format("linear weights=%s m=%d n=%d k=%d", weights, m, n, k));
        expect_same_picks(scratch_format("linear weights=%s m=%d n=%d k=%d linears=2 activation=silu gating=halves",
                                         weights, m, n, k));
        expect_same_picks(
            scratch_format("moe_layer weights=%s tokens=%d experts=%d topk=%d hidden=%d inter=%d shared_inter=%d",
                           weights, m, experts, 1 + below(8), k, n, below(2) * n));
        expect_same_picks(
            scratch_format("moe_router tokens=%d experts=%d topk=4 hidden=%d score=softmax", m, experts, k));
    }
}

static op_plan noted, searched;

/* A layer's plan takes its GEMMs' configs from the search just before, or else searches for them again. */
static void plans_do_not_depend_on_the_search_before(void **state) {
    (void)state;
    const op_call other = parsed_call("linear weights=fp8 m=3 n=384 k=640");
    for (int round = 0; round < ROUNDS; round++) {
        const int m = any_size(13), n = 128 * any_size(6), k = 128 * any_size(6);
        const op_call call = parsed_call(
            round % 2 ? scratch_format("linear weights=fp8 m=%d n=%d k=%d linears=2 activation=silu", m, n, k)
                      : scratch_format("moe_layer weights=int4 tokens=%d experts=16 topk=2 hidden=%d inter=%d "
                                       "shared_inter=%d",
                                       m, k, n, n));
        const device_info device = any_device(), another = any_device();
        config_candidate pick, unused;
        assert_ok(op_check(&call, &device));
        assert_true(config_find(&call, &device, &(config_filter){0}, &pick));
        if (below(2))
            assert_true(config_find(&call, &another, &(config_filter){0}, &unused));
        assert_ok(op_plan_with(&call, &device, &pick.config, &noted));
        assert_ok(op_make_plan(&other, &device, NULL, NULL, &searched));
        assert_ok(op_plan_with(&call, &device, &pick.config, &searched));
        assert_int_equal(noted.step_count, searched.step_count);
        for (int i = 0; i < noted.step_count; i++) {
            assert_string_equal(noted.steps[i].kernel.name, searched.steps[i].kernel.name);
            assert_memory_equal(noted.steps[i].grid, searched.steps[i].grid, sizeof noted.steps[i].grid);
            assert_int_equal(noted.steps[i].shared_bytes, searched.steps[i].shared_bytes);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(gemms_find_the_cheapest),
        scratch_test(no_config_costs_less_than_its_floor),
        scratch_test(layers_find_the_cheapest),
        scratch_test(plans_do_not_depend_on_the_search_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
