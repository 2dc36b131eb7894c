/* Arguments of dg_pack_weights for tests, with no addresses and no output. */
#pragma once

#include "manifest/call.h"
#include "ops/weights/pack.h"
#include "support/test.h"

#include <stdio.h>

/* `keys` are those of the operator pack_weights, without n and k. The arguments state their block, and `k` is 0. */
static inline dg_pack_weights_args checkpoint_args(int n, int k, const char *keys) {
    char line[200];
    call_range range;
    dg_pack_weights_args args;
    snprintf(line, sizeof line, "pack_weights n=%d k=%d %s", n, k, keys);
    assert_ok(call_parse(line, &range));
    pack_example((const pack_problem *)&range.call.problem, &args);
    args.k = 0;
    return args;
}

static inline void add_part(dg_pack_weights_args *args, dg_pack_weights_args other) {
    args->part_count += args->part_count == 0;
    args->parts[args->part_count++] = other.parts[0];
}
