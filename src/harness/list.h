/* Every workload. The includer defines WORKLOAD(its `const workload`). */
WORKLOAD(gemm_workload)
WORKLOAD(gate_workload)
WORKLOAD(kv_store_workload)
WORKLOAD(quantize_workload)
WORKLOAD(transform_scales_workload)
WORKLOAD(logits_workload)
WORKLOAD(topk_workload)
WORKLOAD(prenorm_workload)
