import pytest

pytest.register_assert_rewrite("engine_models", "engine_tests", "reference", "saved_models")


@pytest.fixture(autouse=True)
def fresh_state():
    # Here, since the host tests load their driver before PyTorch.
    import torch

    import deep_gemm

    torch.manual_seed(0)
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_pdl(False)
    deep_gemm.use_deterministic_algorithms(False)
    deep_gemm.set_compile_mode(0)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
