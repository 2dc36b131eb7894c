/* From the GEMMs' arguments as PyTorch's users write them to the forms of <dgjit/gemm.h>. */
#pragma once

#include "framework.h"

/* Each sets a member from its word: a dg_scale_block, or a DG_ACTIVATION_ value. */
bool gemm_read_block(const call_site *site, const char *name, const char *word, void *block);
bool gemm_read_activation(const call_site *site, const char *name, const char *word, void *activation);

/* For a dg_gemm_args or a dg_grouped_gemm_args whose members are read. Gives the scales their dimensions,
 * and flags an alpha other than 1. */
bool gemm_complete(const call_site *site, void *args);
bool gemm_complete_grouped(const call_site *site, void *args);
