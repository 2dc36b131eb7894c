"""What `--quantization dgjit` names in vLLM. It imports no layer, as it is loaded even if nobody asks for it."""

import logging
from typing import Any

import torch
import vllm
from vllm.model_executor.layers import quantization as registry
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ..nn import Quantization
from ._common import NAME, ConfigFacts, check_version

# `from_config` gets only the quantization config, so what it needs of the model's is left in that, under this key.
_NOTE = "dgjit"


def _engines_choice(config: dict[str, Any], hf_config: Any) -> str | None:
    """The method that vLLM would take without the flag."""
    for name in registry.QUANTIZATION_METHODS:
        if chosen := registry.get_quantization_config(name).override_quantization_method(config, None, hf_config):
            return str(chosen)
    return config["quant_method"] if config.get("quant_method") in registry.QUANTIZATION_METHODS else None


class DgjitConfig(ConfigFacts, QuantizationConfig):
    """An instance is only for a checkpoint that vLLM has no config for, such as one with 16-bit weights."""

    def __init__(self, quantization: Quantization | None = None) -> None:
        super().__init__()
        check_version("vllm", vllm.__version__)
        from ._vllm_layers import VllmChooser

        VllmChooser(self, quantization or Quantization(), is_engines=False)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        check_version("vllm", vllm.__version__)
        scopes = hf_config, getattr(hf_config, "text_config", None)
        note = {
            "method": _engines_choice(hf_quant_cfg, hf_config),
            "expert_dtype": next(filter(None, (getattr(scope, "expert_dtype", None) for scope in scopes)), None),
        }
        for scope in scopes:
            for key in ("quantization_config", "compression_config"):
                if isinstance(config := getattr(scope, key, None), dict):
                    config[_NOTE] = note
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        check_version("vllm", vllm.__version__)
        from ._methods import REFUSALS
        from ._vllm_layers import VllmChooser

        config = dict(config)
        note = config.pop(_NOTE, None) or {"method": _engines_choice(config, None)}
        quantization = Quantization(config, note.get("expert_dtype"))
        if note["method"] is None:
            return cls(quantization)
        try:
            own = registry.get_quantization_config(note["method"]).from_config(config)
        except REFUSALS as error:
            logging.getLogger("vllm.dgjit").debug("vLLM's own %s refuses the checkpoint: %s", note["method"], error)
            return cls(quantization)
        return VllmChooser(own, quantization, is_engines=True).config

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """For the layers that dgjit leaves. Each instance's chooser hides this."""
        from ._vllm_layers import default_method

        return default_method(self, layer)

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """The usual one drops GPTQ's activation order."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()


registry.register_quantization_config(NAME)(DgjitConfig)
