import os

import pytest
import torch


@pytest.fixture(autouse=True)
def hopper():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        give_up = pytest.fail if os.environ.get("DG_TEST_REQUIRE_GPU") == "1" else pytest.skip
        give_up("needs a GPU of compute capability 9.0")
    yield
    torch.cuda.synchronize()
