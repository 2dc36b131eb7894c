/* The whole public API of dgjit. It needs no CUDA header. */
#ifndef DGJIT_DGJIT_H
#define DGJIT_DGJIT_H

#include "dgjit/calls.h"
#include "dgjit/core.h"
#include "dgjit/gate.h"
#include "dgjit/gemm.h"
#include "dgjit/indexer.h"
#include "dgjit/jit.h"
#include "dgjit/kv_store.h"
#include "dgjit/linear.h"
#include "dgjit/moe.h"
#include "dgjit/moe_layer.h"
#include "dgjit/quantize.h"
#include "dgjit/weights.h"

#endif
