"""Which scheme each layer of a checkpoint has."""

import json
import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from .._errors import InvalidError, UnsupportedError
from . import _schemes
from ._schemes import CHANNEL, MX, PLAIN, Config, Scheme

_SECTIONS = ("quantization_config", "compression_config")
_FILES_BESIDE = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_UNCONVERTED, _IGNORED = ("modules_to_not_convert", "ignored_layers"), ("ignore", "exclude_modules")
# Engines and checkpoints nest a language model differently.
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "fp8": _schemes.of_fp8,
    "mxfp8": lambda _: Scheme("fp8", "e4m3", MX, "block"),
    "w4afp8": lambda _: Scheme("fp8", "e4m3", (128, 128), "block"),
    "fbgemm_fp8": lambda config: Scheme(
        "fbgemm_fp8", "e4m3", CHANNEL, "token", scale_ub=float(config.get("activation_scale_ub") or 0)
    ),
    "mxfp4": lambda _: Scheme("mxfp4", "mxfp4", MX),
    "awq": _schemes.of_awq,
    "gptq": _schemes.of_gptq,
}
# What engines rename a method to, in the config itself.
_ALIASES = {"compressed_tensors": "compressed-tensors", "gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}


def _matches(pattern: str, names: Iterable[str]) -> bool:
    """A pattern is "re:" and an expression, or a glob for any run of a name's dotted parts."""
    if pattern.startswith("re:"):
        try:
            return any(re.match(pattern.removeprefix("re:"), name) for name in names)
        except re.error as error:
            raise InvalidError(f"the pattern {pattern!r} is no regular expression: {error}") from None
    bare = _WRAPPERS.sub("", pattern)
    if not any(wildcard in bare for wildcard in "*?["):
        is_whole = bare != pattern
        return any(
            f"{_WRAPPERS.sub('', name)}.".startswith(f"{bare}.") if is_whole else f".{bare}." in f".{name}."
            for name in names
        )
    return any(fnmatchcase(f".{name}.", f"*.{bare}.*") for name in names)


def _check_types(config: Config) -> None:
    for key in (*_UNCONVERTED, *_IGNORED):
        patterns = config.get(key) or []
        if not isinstance(patterns, list | tuple) or not all(isinstance(each, str) for each in patterns):
            raise InvalidError(f"{key} = {patterns!r:.80}: must be a list of names")
    for key in ("config_groups", "quantized_layers", "dynamic"):
        members = config.get(key) or {}
        if not isinstance(members, dict) or not all(isinstance(each, dict | None) for each in members.values()):
            raise InvalidError(f"{key} = {members!r:.80}: must be an object of objects")


def _read_json(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidError(f"{path} holds a {type(config).__name__}: must hold an object")
    return config


class Quantization:
    """A checkpoint's `quantization_config`. None, or an empty one, means 16-bit weights.

    `expert_dtype` is the field of that name in a DeepSeek model's config.
    """

    def __init__(self, config: Config | None = None, expert_dtype: str | None = None) -> None:
        config = config or {}
        # ModelOpt's own file nests it.
        nested = config.get("quantization")
        self.config: Config = {**config, **nested} if isinstance(nested, dict) else config
        _check_types(self.config)
        self.expert_dtype = expert_dtype or self.config.get("expert_dtype") or self.config.get("store_dtype")
        method = str(self.config.get("quant_method") or "").lower()
        method = _ALIASES.get(method, method)
        is_modelopt = "quant_algo" in self.config and method not in ("fp8", "w4afp8")
        if is_modelopt or method.startswith("modelopt"):
            method = "modelopt"
        elif method == "mxfp4" and "config_groups" in self.config:
            method = "compressed-tensors"
        elif not method:
            method = "awq" if "w_bit" in self.config else "gptq" if "desc_act" in self.config else ""
        self.method = method

    @staticmethod
    def from_model_config(config: Config) -> "Quantization":
        """From the whole of a config.json."""
        scopes = [config, config.get("text_config") or {}]
        section = next((scope[key] for scope in scopes for key in _SECTIONS if scope.get(key)), None)
        if not isinstance(section, dict | None):
            raise InvalidError(f"quantization_config is a {type(section).__name__}: must be an object")
        return Quantization(section, next((scope["expert_dtype"] for scope in scopes if "expert_dtype" in scope), None))

    @staticmethod
    def from_folder(folder: str | os.PathLike[str]) -> "Quantization":
        """From its config.json, or else from the file that a quantizer wrote beside that."""
        found = Quantization.from_model_config(_read_json(Path(folder, "config.json")))
        beside = [path for name in _FILES_BESIDE if (path := Path(folder, name)).is_file()]
        return Quantization(_read_json(beside[0]), found.expert_dtype) if beside and not found.config else found

    def scheme(self, *names: str) -> Scheme:
        """That of a linear layer, by its name in the checkpoint. Fused layers give each projection's."""
        return self._scheme(names, for_experts=False)

    def expert_scheme(self, name: str) -> Scheme:
        """That of the routed experts under `name`, such as "model.layers.3.mlp.experts"."""
        return self._scheme((name, f"{name}.0.down_proj", f"{name}.0.w2"), for_experts=True)

    def _lists(self, names: tuple[str, ...], *keys: str) -> bool:
        return any(_matches(pattern, names) for key in keys for pattern in self.config.get(key) or ())

    def _scheme(self, names: tuple[str, ...], for_experts: bool) -> Scheme:
        config, method = self.config, self.method
        for pattern, layer in (config.get("quantized_layers") or {}).items() if method != "w4afp8" else ():
            if _matches(pattern, names):
                return _schemes.of_modelopt(layer or {})
        # Where ModelOpt converted parts of an FP8 checkpoint, what it ignored is still FP8.
        is_converted = method == "fp8" and "quant_algo" in config
        if not config or self._lists(names, *_UNCONVERTED, *(() if is_converted else _IGNORED)):
            return PLAIN
        if for_experts and (own := self._own_expert_scheme()):
            return own
        if method == "compressed-tensors":
            return self._compressed_scheme(names, for_experts)
        if method == "modelopt":
            return PLAIN if config.get("quant_algo") in (None, "MIXED_PRECISION") else _schemes.of_modelopt(config)
        if method not in _METHODS:
            served = ", ".join([*_METHODS, "compressed-tensors", "modelopt"])
            raise UnsupportedError(f"quant_method = {method!r}: must be one of {served}")
        for pattern, fields in (config.get("dynamic") or {}).items() if method == "gptq" else ():
            if _matches("re:" + pattern.removeprefix("-:").removeprefix("+:"), names):
                return PLAIN if pattern.startswith("-:") else _schemes.of_gptq({**config, **(fields or {})})
        return _METHODS[method](config)

    def _own_expert_scheme(self) -> Scheme | None:
        if self.method == "w4afp8":
            return _schemes.int4("w4afp8", 4, self.config.get("group_size") or 128, "token")
        if self.method != "fp8":
            return None
        if self.config.get("moe_quant_algo") and not self.config.get("quantized_layers"):
            return _schemes.of_modelopt({"quant_algo": self.config["moe_quant_algo"]})
        if self.expert_dtype in ("fp4", "mxfp4"):
            return Scheme("mxfp4", "mxfp4", MX, "block", self.config.get("scale_fmt") == "ue8m0")
        return None

    def _compressed_scheme(self, names: tuple[str, ...], for_experts: bool) -> Scheme:
        if self.config.get("transform_config"):
            raise UnsupportedError("transform_config is given: weights that need rotated inputs are not served")
        # A target is a pattern, or else the name of a class. The most particular one counts.
        ranked = []
        for group in filter(None, (self.config.get("config_groups") or {}).values()):
            for target in group.get("targets") or ["Linear"]:
                is_expert_class = target[:1].isupper() and re.search("(?i)moe|experts", target)
                if target == "Linear" or (for_experts and is_expert_class) or _matches(target, names):
                    ranked.append((2 if target == "Linear" else 1 if is_expert_class else 0, group))
        return _schemes.of_compressed_group(min(ranked, key=lambda pair: pair[0])[1]) if ranked else PLAIN
