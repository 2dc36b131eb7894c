"""The script that times warm calls has a working call of every operator."""

import inspect

import dgjit
import host_time

# These run while a model loads, or launch nothing.
NO_WARM_CALL = {"cache_kernel", "kv_page_bytes", "pack_fp4", "pack_weights", "warmup"}


def test_every_operator_is_timed(gpu):
    launching = set()
    for name, *forms in host_time.calls():
        for call in filter(None, forms):
            before = gpu.launches()
            call()
            assert gpu.launches() > before or name == "mm", name
        launching.add(name)
    functions = {name for name in dgjit.__all__ if inspect.isfunction(getattr(dgjit, name))}
    assert functions - launching == NO_WARM_CALL
