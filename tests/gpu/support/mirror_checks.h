/* Checks that suit any call whose tensors are mirrors. */
#pragma once

#include "gpu/support/token_test.h"

/* Checks each call in both layouts, with an allocation for each tensor, whose ends compute-sanitizer then sees. */
void expect_right_in_own_allocations(const char *const *calls, int count);
/* See repeats_give_the_same_bits. */
void expect_repeats_to_agree(const char *call);
/* Replays a graph of the call, before and after `change_inputs`. */
void expect_replays_to_follow(const char *call, void (*change_inputs)(op_trial *trial));
/* Spreads each tensor's outermost slices over more than 4 GiB. Each slice must be contiguous, which for some scales
 * takes `flip_scales`. */
void expect_right_when_spread_out(const char *call, bool flip_scales);
