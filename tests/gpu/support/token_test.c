#include "gpu/support/token_test.h"

#include "harness/configs.h"

#include <stdio.h>

enum { CALL_BYTES = 300 };

op_trial *start_call(token_variation variation, const char *format, ...) {
    static op_trial trial;
    static token_variation kept;
    static uint64_t seed;
    char call[CALL_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(call, sizeof call, format, values);
    va_end(values);
    kept = variation;
    test_announce("%s", call);
    if (!is_ok(trial_create_from_text(test_gpu(), call, &(trial_options){.seed = ++seed, .variation = &kept}, &trial)))
        fail_test("no trial was made");
    return &trial;
}

void assert_right_in_both_layouts(const char *format, ...) {
    char call[CALL_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(call, sizeof call, format, values);
    va_end(values);
    assert_trial_right(start_call((token_variation){0}, "%s", call), NULL);
    assert_trial_right(start_call((token_variation){.gap = 1, .flip_scales = true}, "%s", call), NULL);
}

void assert_every_config_right(op_trial *trial) {
    config_list configs;
    assert_ok(configs_select(&trial->call, gpu_device(trial->gpu), (config_request){.sweep = true}, &configs));
    assert_true(configs.count > 1);
    for (int i = 0; i < configs.count; i++)
        assert_trial_right(trial, &configs.choices[i].config);
    configs_free(&configs);
}

void set_reals(op_trial *trial, const char *input, int64_t row, const float *values, int count) {
    const mirror *view = mirror_find(trial, input);
    for (int i = 0; i < count; i++)
        write_real(view, view->host + mirror_offset(view, 0, row, i), values[i]);
    mirror_upload(trial, view);
}

void set_integers(op_trial *trial, const char *input, const int64_t *values, int count) {
    const mirror *view = mirror_find(trial, input);
    for (int i = 0; i < count; i++)
        set_integer(view, 0, i, values[i]);
    mirror_upload(trial, view);
}

const uint8_t *seen_at(const op_trial *trial, const char *output, int64_t row, int64_t column) {
    const mirror *view = mirror_find(trial, output);
    return view->seen + mirror_offset(view, 0, row, column);
}

float seen_real(const op_trial *trial, const char *output, int64_t row, int64_t column) {
    return read_real(mirror_find(trial, output), seen_at(trial, output, row, column));
}
