"""Importing this lets `from_pretrained` load a model onto dgjit. docs/transformers.md is the manual.

Ask with `experts_implementation="dgjit"` or `quantization_config=DgjitConfig()`. Other models load as before.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Module

from .._errors import Error, InvalidError, UnsupportedError, choose
from .._options import Options
from .._packing import Shard
from ..nn import PLAIN, Linear, Quantization, Scheme, warmup
from ._common import NAME, Report, check_gpu, check_version, is_plain_matrix, options_for

check_version("transformers", transformers.__version__)

from transformers import modeling_utils  # noqa: E402
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key  # noqa: E402
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS  # noqa: E402
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer  # noqa: E402
from transformers.utils.quantization_config import QuantizationConfigMixin  # noqa: E402

from ._transformers_experts import arithmetic_of, is_experts, new_experts  # noqa: E402
from ._transformers_fusion import Part, fuse, parts_of  # noqa: E402
from ._transformers_layers import GroupedLinear, adopt_16_bit, is_grouped_linear  # noqa: E402

__all__ = ["DgjitConfig", "convert"]

_HALVES = (torch.bfloat16, torch.float16)


class DgjitConfig(QuantizationConfigMixin):
    """How to run a checkpoint, whose own config says how it is quantized.

    Kernels are loaded at once for up to `max_tokens` tokens in a batch. With `inputs="16_bit"` no activation is
    quantized, whatever the checkpoint says. `batch_invariant` is as in `dgjit.Options`.
    """

    def __init__(
        self,
        *,
        max_tokens: int = 8192,
        inputs: Literal["checkpoint", "16_bit"] = "checkpoint",
        batch_invariant: bool = False,
    ) -> None:
        choose("inputs", inputs, dict.fromkeys(("checkpoint", "16_bit")))
        if max_tokens < 1:
            raise InvalidError(f"max_tokens = {max_tokens}: must be at least 1")
        self.quant_method = NAME
        self.max_tokens, self.inputs, self.batch_invariant = max_tokens, inputs, batch_invariant


class _Quantized(NamedTuple):
    """A module whose weights are quantized in the checkpoint."""

    module: Any
    stored_name: str
    tensors: dict[str, Tensor]


class _Vacancy(Module):
    """Has no parameter for transformers to load. Some models' initialization touches a child's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = torch.empty(0, 0), torch.empty(0)


def _holds_codes(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and (tensor.itemsize == 1 or tensor.dtype == torch.int32)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise


def _find_quantized(
    model: Module, tensors: Mapping[str, Tensor], rename: Callable[[str], str] = str
) -> dict[str, _Quantized]:
    """By their names in the model. `rename` takes the name of a module in the checkpoint."""
    modules = dict(model.named_modules())
    owned: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        stored_name, _, leaf = key.rpartition(".")
        name = rename(stored_name)
        # One expert's projection.
        if (parts := re.fullmatch(r"(.*)\.(\d+\.\w+)", name)) and is_experts(modules.get(parts[1], model)):
            name, leaf, stored_name = parts[1], f"{parts[2]}.{leaf}", stored_name.rsplit(".", 2)[0]
        owned[name, stored_name][leaf] = tensor
    found = {}
    for (name, stored_name), own in owned.items():
        module = modules.get(name)
        is_served = module and (type(module) is torch.nn.Linear or is_grouped_linear(module) or is_experts(module))
        if is_served and any(map(_holds_codes, own.values())):
            found[name] = _Quantized(module, stored_name, own)
    return found


def _layer_of(name: str) -> str:
    """The name up to its first number, such as "model.layers.3"."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def _refuse_stray_codes(model: Module, others: Mapping[str, Tensor], rename: Callable[[str], str]) -> None:
    """`others` are the tensors that transformers is to load.

    It would take codes for weights and drop their scales. Or, under names that it does not know, it would skip them
    and leave their layer with random weights. Codes of a layer that lacks nothing, such as a draft head's, do no harm.
    """
    reals = {name.removesuffix(".weight"): each for name, each in model.named_parameters() if each.is_floating_point()}
    loaded = {rename(key.removesuffix(".weight")) for key in others}
    lacking = {_layer_of(name) for name, each in reals.items() if each.ndim > 1 and name not in loaded}
    for key in (key for key, tensor in others.items() if _holds_codes(tensor)):
        owners = [rename(owner) for owner in (key.rpartition(".")[0], key, key.removesuffix("_blocks"))]
        if any(owner in reals for owner in owners) or _layer_of(owners[0]) in lacking:
            raise UnsupportedError(f"{key} is quantized, but is of no nn.Linear or experts: only those are served")


def _new_module(quantized: _Quantized, parent: Module, scheme: Scheme, like: Tensor, options: Options) -> Module:
    (module, _, tensors), device = quantized, like.device
    if scheme == PLAIN:
        raise InvalidError("its weights are quantized, but the quantization config leaves them out, or there is none")
    if is_experts(module):
        return new_experts(module, parent, tensors, scheme, device, options)
    tensors, groups = {name: each.to(device) for name, each in tensors.items()}, getattr(module, "n_groups", 1)
    layers = [Linear.from_checkpoint(tensors, scheme, n_shard=Shard(i, groups), options=options) for i in range(groups)]
    stored, shape = [groups * layers[0].out_features, layers[0].in_features], [module.out_features, module.in_features]
    if stored != shape:
        raise InvalidError(f"its weights are {stored}: the model needs {shape}")
    if (layers[0].bias is None) != (module.bias is None):
        raise InvalidError(f"the checkpoint has {'a' if module.bias is None else 'no'} bias for it, unlike the model")
    # Some models' code asks a layer's weight which type and device its inputs are to have.
    for layer in layers:
        vars(layer.weight).update(dtype=like.dtype, device=device)
    return GroupedLinear(layers) if is_grouped_linear(module) else layers[0]


def _convert(model: Module, found: Mapping[str, _Quantized], quantization: Quantization, config: DgjitConfig) -> str:
    check_gpu()
    options, report = options_for(config.batch_invariant), Report("transformers")
    like = next((each for each in model.parameters() if each.dtype in _HALVES and not each.is_meta), None)
    if like is None:
        raise InvalidError("the model has no torch.bfloat16 or torch.float16 parameter: give it one of those as dtype")
    device, dtype = like.device, like.dtype

    def scheme_of(quantized: _Quantized) -> Scheme:
        find = quantization.expert_scheme if is_experts(quantized.module) else quantization.scheme
        scheme = find(quantized.stored_name)
        return scheme.with_16_bit_inputs() if config.inputs == "16_bit" else scheme

    def part_named(name: str) -> Part | None:
        if quantized := found.get(name):
            tensors = {key: each.to(device) for key, each in quantized.tensors.items()}
            return Part(quantized.module, scheme_of(quantized), tensors)
        if type(module := _submodule(model, name)) is torch.nn.Linear and is_plain_matrix(module.weight):
            return Part(module, PLAIN, {key: each.data for key, each in module.named_parameters()})
        return None

    for name in [name for name, _ in model.named_modules() if name]:
        # What lay inside a module that has been replaced.
        if (module := _submodule(model, name)) is None:
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        # transformers widens these 16-bit weights to FP32, which would then be the type of every layer's input.
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.to(dtype)
        with _naming(name):
            parts = [part for leaf in parts_of(module) if (part := part_named(f"{name}.{leaf}"))]
            if len(parts) == 3 and (fused := fuse(module, parts, options)):
                model.set_submodule(name, fused)
                report.serve("fused linears" if fused is module else "MLPs", parts[0].scheme)
            elif quantized := found.get(name):
                scheme = scheme_of(quantized)
                model.set_submodule(name, _new_module(quantized, parent, scheme, like, options))
                report.serve("expert layers" if is_experts(quantized.module) else "linears", scheme)
            elif is_experts(module):
                try:
                    arithmetic_of(module)
                except UnsupportedError as error:
                    report.leave("expert layers", error)
                else:
                    model.set_submodule(name, new_experts(module, parent, None, PLAIN, device, options))
                    report.serve("expert layers", PLAIN)
            elif kind := adopt_16_bit(module, options):
                report.serve(kind)
    warmup(model, config.max_tokens, dtype)
    return str(report)


def _submodule(model: Module, name: str) -> Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def convert(
    model: Module,
    tensors: Mapping[str, Tensor] | None = None,
    quantization: Quantization | None = None,
    config: DgjitConfig | None = None,
) -> str:
    """Moves the layers of a model that is already on the GPU, or of a part of one, to dgjit. Returns what runs where.

    `tensors` may hold quantized weights to use in place of the layers' own, named as the model's modules are.
    """
    found = _find_quantized(model, tensors or {})
    for name in tensors or ():
        if not any(name.startswith(f"{owner}.") for owner in found):
            raise InvalidError(f"{name} belongs to no quantized linear layer or experts of the model")
    return _convert(model, found, quantization or Quantization(), config or DgjitConfig())


class DgjitQuantizer(HfQuantizer):
    """transformers loads all that is not quantized. The rest is read and packed afterwards, a layer at a time."""

    quantization: Quantization

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in _HALVES:
            raise InvalidError(f"dtype = {dtype}: must be torch.bfloat16 or torch.float16")
        return dtype

    def update_device_map(self, device_map: Any) -> Any:
        check_gpu()
        if device_map is None or (isinstance(device_map, str) and torch.cuda.device_count() == 1):
            return {"": torch.device("cuda", torch.cuda.current_device())}
        if isinstance(device_map, str) or len(set(device_map.values())) > 1:
            raise UnsupportedError(f"device_map = {device_map!r}: must be one GPU, such as 'cuda'")
        return device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self.model, self.files = model, [file for file in checkpoint_files or () if file.endswith(".safetensors")]
        if not self.quantization.config and self.files and (Path(self.files[0]).parent / "config.json").is_file():
            self.quantization = Quantization.from_folder(Path(self.files[0]).parent)
        if self.quantization.config and not self.files:
            raise UnsupportedError("the checkpoint is quantized, and has no safetensors files: only those are read")

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        """The last step before loading, and the first that knows how the checkpoint's names map to the model's."""
        model, transforms = self.model, copy.deepcopy(weight_conversions)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        children, prefix = dict(model.named_children()), f"{model.base_model_prefix}."

        def rename(stored_name: str, converters: Sequence[Any] = ()) -> str:
            name = rename_source_key(f"{stored_name}.weight", renamings, converters)[0].removesuffix(".weight")
            choices = name, name.removeprefix(prefix), prefix + name
            return str(next((each for each in choices if each.partition(".")[0] in children), name))

        # These only map the files.
        tensors = {key: tensor for file in self.files for key, tensor in load_file(file).items()}
        self.found = _find_quantized(model, tensors, rename)
        for name in self.found:
            model.set_submodule(name, _Vacancy())
        taken = [rf"(^|\.){re.escape(name.removeprefix(prefix))}\." for name in self.found]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *taken}
        stems = tuple(f"{each.stored_name}." for each in self.found.values())
        others = {key: tensor for key, tensor in tensors.items() if not key.startswith(stems)}
        _refuse_stray_codes(model, others, lambda name: rename(name, converters))
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        line = _convert(model, self.found, self.quantization, self.quantization_config)
        del self.model, self.found
        # The library shows nothing below a warning.
        transformers.logging.get_logger("transformers.dgjit").warning(line)
        return model

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _get_hf_quantizer(config: Any, quantization_config: Any, *arguments: Any, **keywords: Any) -> Any:
    """transformers lets no quantizer take another method's checkpoint, so that method's config is taken away."""
    text_config = config.get_text_config(decoder=True)
    is_named = NAME in (config._experts_implementation, text_config._experts_implementation)
    if not is_named and not isinstance(quantization_config, DgjitConfig):
        return _own_get_hf_quantizer(config, quantization_config, *arguments, **keywords)
    if not isinstance(quantization_config, DgjitConfig | None):
        kind = type(quantization_config).__name__
        raise InvalidError(f"quantization_config is a {kind}: under dgjit, must be a DgjitConfig or None")
    if getattr(config, "distributed_config", None) is not None:
        raise UnsupportedError("distributed_config is given: in transformers, dgjit serves a model on one GPU")
    quantization = Quantization.from_model_config(config.to_dict())
    for scope in (config, text_config):
        vars(scope).pop("quantization_config", None)
    if is_named:
        # For any experts that stay with transformers.
        config._experts_implementation = None
    quantizer, *rest = _own_get_hf_quantizer(config, quantization_config or DgjitConfig(), *arguments, **keywords)
    quantizer.quantization = quantization
    return quantizer, *rest


def _unconverted_experts(experts: Module, *_: Any, **__: Any) -> Tensor:
    raise InvalidError(
        f"{type(experts).__name__} has no packed weights: load the model by from_pretrained with "
        "experts_implementation='dgjit', or pass it to dgjit.plugins.transformers.convert"
    )


register_quantization_config(NAME)(DgjitConfig)
register_quantizer(NAME)(DgjitQuantizer)
ALL_EXPERTS_FUNCTIONS.register(NAME, _unconverted_experts)
_own_get_hf_quantizer, modeling_utils.get_hf_quantizer = modeling_utils.get_hf_quantizer, _get_hf_quantizer
