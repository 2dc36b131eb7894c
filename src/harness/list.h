/* Every workload. The includer defines WORKLOAD(its `const workload`). */
WORKLOAD(gemm_workload)
