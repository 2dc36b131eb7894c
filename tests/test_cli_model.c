/* dgjit warmup --model, and the manifests that it made for cache/manifests/. */
#include "base/arith.h"
#include "base/clock.h"
#include "support/command.h"
#include "support/models.h"
#include "support/scratch.h"
#include "support/test.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#define SMALL_CRLF "\"hidden_size\": 1024,\r\n\"num_attention_heads\": 8,\r\n\"intermediate_size\": 3072"

static const char *config_file(const char *members) {
    return scratch_file("model/config.json", json_of(members));
}

static void a_file_or_its_folder_gives_the_calls_and_names_what_is_skipped(void **state) {
    (void)state;
    const char *path = config_file(SMALL_CRLF ", \"vision_config\": {}, \"audio_config\": {}");
    const command_result result = expect_dgjit(0, "warmup --model %s --tp 2 --max-tokens 9 --dry-run", path);
    assert_string_equal(without_linear(result.out),
                        "bf16_dense m=1..9 n=1536 k=1024\nbf16_dense m=1..9 n=1024 k=512\n"
                        "bf16_dense m=1..9 n=3072 k=1024\nbf16_dense m=1..9 n=1024 k=1536\n");
    assert_string_equal(result.err, "dgjit: skipped vision_config: only the language model is read\n"
                                    "dgjit: skipped audio_config: only the language model is read\n");
    assert_string_equal(expect_dgjit(0, "warmup --model %s --tp 2 --max-tokens 9 --dry-run", scratch_path("model")).out,
                        result.out);
    config_file(SMALL_CRLF ", \"model_type\": 7"); /* It only names the model. */
    assert_contains(expect_dgjit(0, "warmup --model %s cache/manifests/demo.json --dry-run", path).out, "bmk_bnk_mn");
    scratch_file("model/hf_quant_config.json", "{}");
    assert_contains(expect_dgjit(0, "warmup --model %s --dry-run", path).err, "skipped hf_quant_config.json: ");
    assert_int_equal(access(scratch_path("cache"), F_OK), -1);
}

static void bad_input_is_refused_with_or_without_a_gpu(void **state) {
    (void)state;
    static const char *const cases[][2] = {{"--tp 3", "config.json:2: attention: num_attention_heads gives 8"},
                                           {"--tp 0", "--tp '0'"},
                                           {"--ep 1025", "--ep '1025'"},
                                           {"--redundant-experts -1", "from 0 to 65536"},
                                           {"--redundant-experts 8", "the model has no experts"},
                                           {"--max-tokens 99999999999", "from 1 to 1048576"}};
    const char *path = config_file(SMALL_CRLF);
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(expect_dgjit(2, "warmup --model %s %s", path, cases[i][0]).err, cases[i][1]);
    assert_contains(expect_dgjit(2, "warmup --model %s", scratch_folder()).err, "config.json: No such file");
    assert_contains(expect_dgjit(2, "warmup cache/manifests/demo.json --ep 2").err, "--ep needs --model");
    assert_int_equal(access(scratch_path("cache"), F_OK), -1);
}

static void a_model_whose_every_layer_is_skipped_is_a_failure(void **state) {
    (void)state;
    const char *path = config_file(SMALL_CRLF ", \"quantization_config\": {\"quant_method\": \"awq\", \"bits\": 3}");
    for (int no_compile = 0; no_compile < 2; no_compile++) {
        setenv("DG_JIT_NO_COMPILE", no_compile ? "1" : "0", 1);
        const command_result result = expect_dgjit(2, "warmup --model %s --device h100 --json", path);
        assert_contains(result.err, "every layer of the model was skipped");
        assert_contains(result.out, "{\"kernels\":0,");
        assert_contains(result.out, "\"skipped\":[{\"layer\":\"attention\",\"reason\":\"weights are ");
        assert_int_equal(count_occurrences(result.out, "\"layer\""), count_occurrences(result.err, "dgjit: skipped "));
    }
    assert_string_equal(expect_dgjit(2, "warmup --model %s --dry-run --json", path).out, "");
    expect_dgjit(0, "warmup --model %s cache/manifests/demo.json --dry-run", path);
    assert_contains(expect_dgjit(1, "warmup --model %s --device h100 --json", config_file(SMALL_CRLF)).out,
                    "\"skipped\":[]");
}

static void redundant_experts_fill_the_ranks(void **state) {
    (void)state;
    const char *path = config_file(DEEPSEEK_V3);
    assert_contains(expect_dgjit(2, "warmup --model %s --ep 72 --dry-run", path).err,
                    "With --redundant-experts 32 it would");
    const char *out = expect_dgjit(0, "warmup --model %s --ep 72 --redundant-experts 32 --dry-run --json", path).out;
    assert_contains(out, "--ep 72 --redundant-experts 32 --max-tokens");
    assert_contains(out, "\"op\":\"fp8_masked\",\"groups\":4,");
}

static void a_folder_may_have_params_json_in_place_of_a_config(void **state) {
    (void)state;
    scratch_file("model/params.json", json_of("'dim': 512, 'n_heads': 4, 'hidden_dim': 640, 'n_layers': 2"));
    assert_contains(expect_dgjit(0, "warmup --model %s/ --dry-run", scratch_path("model")).out, "n=1280 k=512");
    config_file(SMALL);
    assert_lacks(expect_dgjit(0, "warmup --model %s --dry-run", scratch_path("model")).out, "k=512");
}

static void a_killed_run_resumes_and_the_next_compiles_nothing(void **state) {
    (void)state;
    const char *line = scratch_format("warmup --model %s --max-tokens 20 --device h100", config_file(SMALL_CRLF));
    const pid_t first = command_start(scratch_format("%s -j1", line), NULL, NULL);
    for (const double deadline = clock_seconds() + 120; count_files(scratch_path("cache"), ".dgk") == 0; usleep(1000))
        assert_true(clock_seconds() < deadline);
    kill(first, SIGKILL);
    assert_int_equal(command_finish(first).status, -SIGKILL);
    expect_dgjit(0, "cache verify");
    assert_lacks(expect_command(0, line).out, " 0 compiled");

    setenv("DG_JIT_NO_COMPILE", "1", 1);
    assert_contains(expect_command(0, line).out, " 0 compiled");
    assert_contains(expect_dgjit(1, "%s --max-tokens 4096", line).err, "bf16_dense m=1..4096");
}

static void the_shipped_manifests_are_what_the_command_prints(void **state) {
    (void)state;
    static const char *const shipped[][2] = {
        {"deepseek-v3", DEEPSEEK_V3}, {"deepseek-v4-flash", DEEPSEEK_V4_FLASH}, {"qwen3-235b", QWEN3_235B}};
    int stale = 0;
    for (int i = 0; i < COUNT_OF(shipped); i++) {
        const char *path = scratch_format("cache/manifests/%s.json", shipped[i][0]);
        const char *printed =
            expect_dgjit(0, "warmup --model %s --tp 8 --ep 8 --dry-run --json", config_file(shipped[i][1])).out;
        if (strcmp(scratch_read(path), printed) == 0) {
            expect_dgjit(0, "warmup %s --dry-run", path);
            continue;
        }
        const char *fresh = scratch_format(TEST_BUILD_DIR "/manifests/%s.json", shipped[i][0]);
        write_file(fresh, printed, strlen(printed));
        print_error("out of date: cp %s %s\n", fresh, path);
        stale++;
    }
    assert_int_equal(stale, 0);
}

int main(void) {
    if (chdir(TEST_SOURCE_DIR) != 0)
        return 1;
    const struct CMUnitTest tests[] = {
        scratch_test(a_file_or_its_folder_gives_the_calls_and_names_what_is_skipped),
        scratch_test(bad_input_is_refused_with_or_without_a_gpu),
        scratch_test(a_model_whose_every_layer_is_skipped_is_a_failure),
        scratch_test(redundant_experts_fill_the_ranks),
        scratch_test(a_folder_may_have_params_json_in_place_of_a_config),
        scratch_test(a_killed_run_resumes_and_the_next_compiles_nothing),
        scratch_test(the_shipped_manifests_are_what_the_command_prints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
