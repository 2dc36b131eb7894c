/* Remembers which shapes have had their whole kernel set prepared. Forgetting or confusing one costs only time. */
#pragma once

#include "functions.h"

/* Equal for calls that differ only in their addresses and their count of rows. Never 0. */
uint64_t prepared_key(const function *called, const void *args, int device, int64_t max_rows);
bool prepared_has(uint64_t key);
void prepared_add(uint64_t key);
