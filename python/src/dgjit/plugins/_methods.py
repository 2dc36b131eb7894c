"""The quantization methods of vLLM and SGLang, whose interfaces are nearly the same."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from .._errors import InvalidError, UnsupportedError
from .._options import Options
from .._packing import Shard
from ..nn import PLAIN, ExpertLayer, Linear, Quantization, Scheme, linear
from ..nn._expert_tensors import pack_projections
from ..nn._experts import Arithmetic
from ..nn._layer import warming
from ._common import Report, check_gpu, is_plain_matrix
from ._staging import Loader, Matrix, Staging, Stored, after_cuts

# Latent attention multiplies by these weights itself, in the engine's layout.
_ABSORBED = ("kv_b_proj", "wo_a")
# The checkpoint's names for the parts of fused layers. An engine lists them only in its own configs.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# What an engine raises for a scheme that it lacks, or that its kernels cannot run at these sizes.
REFUSALS = (ValueError, AssertionError, RuntimeError)


class Settings(NamedTuple):
    options: Options
    max_tokens: int
    is_dummy: bool
    """Whether the engine makes up the weights."""

    @property
    def warming(self) -> Options:
        return warming(self.options, self.max_tokens)


class _Unloaded:
    """In place of a layer that got no weights. Models build some that they never run, so only running it fails."""

    options = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *_: object) -> NoReturn:
        raise InvalidError(f"{self.name} has no weights: the checkpoint lacks them, or the engine did not load them")

    project = __call__


class Chooser:
    """Stands in for a config's `get_quant_method`, and gives dgjit each layer that it serves.

    The config is the engine's own for the checkpoint, if it has one, since models' code tests its class and name.
    """

    engine: str

    def __init__(self, config: Any, quantization: Quantization, is_engines: bool) -> None:
        self.config, self.quantization, self.is_engines = config, quantization, is_engines
        self.report, self.pending = Report(self.engine), 0
        config.get_quant_method = self

    # The adapter's part.

    def __call__(self, layer: Any, prefix: str) -> Any:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def log(self, line: str) -> None:
        raise NotImplementedError

    def engines_method(self, layer: Any, prefix: str) -> Any:
        return type(self.config).get_quant_method(self.config, layer, prefix)

    def leave(self, layer: Any, prefix: str, kind: str, reason: object, scheme: Scheme | None) -> Any:
        if not self.is_engines and scheme != PLAIN:
            raise UnsupportedError(f"{prefix}: {reason}. Nor does {self.engine} itself load this checkpoint")
        self.report.leave(kind, reason)
        return self.engines_method(layer, prefix)

    def for_linear(self, layer: Any, prefix: str, unquantized: type, plain: Any, packed: Any) -> Any:
        """`unquantized` is the engine's class for 16-bit weights. `plain` and `packed` are ours."""
        check_gpu()
        stem, _, leaf = prefix.rpartition(".")
        usual = () if self.is_engines else _FUSED.get(leaf, ())
        fused = getattr(self.config, "packed_modules_mapping", {}).get(leaf, usual)
        try:
            scheme = self.quantization.scheme(prefix, *(f"{stem}.{name}" for name in fused))
        except UnsupportedError as error:
            return self.leave(layer, prefix, "linears", error, None)
        if self.is_engines and scheme != PLAIN and leaf in _ABSORBED:
            return self.leave(layer, prefix, "linears", "attention reads their weights", scheme)
        if self.is_engines:
            # The engine knows best which of its layers the checkpoint's exclusions mean.
            try:
                own = self.engines_method(layer, prefix)
            except Exception:
                # It found no kernel of its own, which matters only if dgjit has none either.
                if scheme == PLAIN:
                    raise
            else:
                if type(own) is unquantized:
                    scheme = PLAIN
                elif scheme == PLAIN or own is None:
                    self.report.leave("linears", "the config names no scheme for them")
                    return own
            # It would choose the loader for the engine's method.
            vars(layer).pop("scheme", None)
        return plain(self) if scheme == PLAIN else packed(self, scheme, prefix)

    def for_experts(self, layer: Any, prefix: str, make: Callable[["Chooser", Scheme, Any, str], Any]) -> Any:
        """`make` raises UnsupportedError for a layer that is to stay with the engine."""
        check_gpu()
        scheme = None
        try:
            scheme = self.quantization.expert_scheme(prefix)
            return make(self, scheme, layer, prefix)
        except UnsupportedError as error:
            return self.leave(layer, prefix, "expert layers", error, scheme)

    def skips_empty(self, layer: Any, name: str, kind: str, stagings: Sequence[Staging]) -> bool:
        """Finishes a layer for which nothing has arrived, and returns whether it was one."""
        if not all(staging.is_empty() for staging in stagings):
            return False
        for staging in stagings:
            staging.discard()
        layer.dgjit = _Unloaded(name)
        self.report.leave(kind, "they got no weights, and cannot run")
        self.count_loaded()
        return True

    def count_loaded(self) -> None:
        self.pending -= 1
        if self.pending == 0:
            self.log(str(self.report))


class PlainLinearMethod:
    """Comes before the engine's own class for 16-bit weights, which keeps them where its models' code expects them."""

    def __init__(self, chooser: Chooser) -> None:
        super().__init__()
        self.chooser = chooser
        self.options: Options | None = None
        self.is_loaded = False

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        self.settings = self.chooser.settings()
        self.chooser.pending += 1
        super().create_weights(layer, *arguments, **keywords)  # type: ignore[misc]

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)  # type: ignore[misc]
        if self.is_loaded:
            return
        weight, self.is_loaded = getattr(layer, "weight", None), True
        if weight is not None and is_plain_matrix(weight):
            self.options = self.settings.options
            x = weight.data.new_empty((1, weight.shape[1]))
            for bias in (None, layer.bias):
                linear(x, weight.data, bias, options=self.settings.warming)
            self.chooser.report.serve("linears", PLAIN)
        else:
            self.chooser.report.leave("linears", "not 16-bit rows of whole 16 bytes")
        self.chooser.count_loaded()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.options is None or not isinstance(x, Tensor) or x.dtype != layer.weight.dtype:
            return super().apply(layer, x, bias)  # type: ignore[misc,no-any-return]
        return linear(x, layer.weight, bias, options=self.options)


class PackedLinearMethod:
    def __init__(self, chooser: Chooser, scheme: Scheme, prefix: str) -> None:
        super().__init__()
        self.chooser, self.quant_config, self.given, self.name = chooser, chooser.config, scheme, prefix

    def make_parameter(self, data: Tensor, stored: Stored | None, loader: Loader) -> Parameter:
        raise NotImplementedError

    def rank(self, layer: Any) -> int:
        raise NotImplementedError

    def projections(self, sizes: Sequence[int]) -> list[int]:
        """The rows of each of the checkpoint's matrices that the layer fuses."""
        return list(sizes)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: Sequence[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Loader,
        **_: Any,
    ) -> None:
        parts, k, scheme = self.projections(output_partition_sizes), input_size_per_partition, self.given
        rows = parts[:-1] if sum(parts) == output_size else parts
        try:
            cut = after_cuts(scheme, rows, [] if k == input_size or scheme.reordered else [k])
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.name}: {error}") from None
        matrix = Matrix(parts, k, output_size, input_size)
        self.dtype, self.settings = params_dtype, self.chooser.settings()
        how = params_dtype, weight_loader, self.make_parameter, self.settings.is_dummy
        self.staging = Staging(layer, "", matrix, scheme, cut, *how)
        layer.input_size_per_partition = k
        self.chooser.pending += 1

    def process_weights_after_loading(self, layer: Any) -> None:
        staging, settings = self.staging, self.settings
        if staging.is_released or self.chooser.skips_empty(layer, self.name, "linears", [staging]):
            return
        k_shard = Shard(self.rank(layer), staging.k // staging.matrix.k) if staging.k != staging.matrix.k else None
        packed = Linear.from_checkpoint(
            staging.release(self.name), staging.scheme, k_shard=k_shard, options=settings.options
        )
        # Once packing has ended, nothing in a step writes these bytes: updates are refused, and the engines offload
        # only parameters. What they restore after sleeping is complete before a step's first kernel has ended.
        if (data := packed.weight.data).is_cuda:
            torch.cuda.synchronize(data.device)
        packed.constant_weights = True
        x = data.new_empty((1, packed.in_features), dtype=self.dtype)
        for bias in (None, layer.bias):
            packed.project(x, bias, settings.warming)
        layer.dgjit = packed
        self.chooser.report.serve("linears", staging.scheme)
        self.chooser.count_loaded()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed: Linear = layer.dgjit
        return packed.project(x, bias, packed.options)


def plain_parameter(data: Tensor, loader: Loader, **attributes: object) -> Parameter:
    parameter = Parameter(data, requires_grad=False)
    for name, value in {"weight_loader": loader, **attributes}.items():
        setattr(parameter, name, value)
    return parameter


def _expert_parameter(data: Tensor, stored: Stored | None, loader: Loader) -> Parameter:
    if stored is None:
        return plain_parameter(data, loader)
    kind = "block" if stored.rows > 1 else "group"
    return plain_parameter(data, loader, is_transposed=stored.is_transposed, quant_method=kind)


class ExpertsMethod:
    """An adapter's `__init__` calls `plan`."""

    bias_name: str
    """The engine's, after "w13_" and "w2_"."""

    def plan(
        self,
        chooser: Chooser,
        scheme: Scheme,
        prefix: str,
        obstacles: dict[str, object],
        *,
        width: int,
        tp_size: int,
        topk: int,
        has_bias: bool,
        arithmetic: Arithmetic,
    ) -> None:
        """`obstacles` says whether each reason to leave the layer holds. `width` is a rank's share of an expert's."""
        for reason, holds in {**obstacles, "they have an activation order": scheme.reordered}.items():
            if holds:
                raise UnsupportedError(reason)
        # gpt-oss's loaders cut MXFP4 experts between groups, and leave the last rank's padded.
        if has_bias and scheme.format == "mxfp4":
            width = -(-width // 32) * 32
        is_split = arithmetic.get("gating", "halves") == "halves"
        self.cut = after_cuts(scheme, [width] if is_split or tp_size > 1 else [], [width] if tp_size > 1 else [])
        self.parts = [width] * 2 if is_split else [width] if arithmetic["gating"] == "none" else [2 * width]
        self.chooser, self.quant_config, self.given, self.name = chooser, chooser.config, scheme, prefix
        self.width, self.tp_size, self.topk, self.has_bias = width, tp_size, topk, has_bias
        self.arithmetic: Arithmetic = {**arithmetic, "power_of_two": scheme.power_of_two}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Loader,
        **_: Any,
    ) -> None:
        full_width, experts = self.width * self.tp_size, (num_experts,)
        matrices = {
            "w13_": Matrix(self.parts, hidden_size, full_width, hidden_size, experts),
            "w2_": Matrix([hidden_size], self.width, hidden_size, full_width, experts),
        }
        self.dtype, self.settings = params_dtype, self.chooser.settings()
        how = params_dtype, weight_loader, _expert_parameter, self.settings.is_dummy
        self.stagings = [Staging(layer, key, each, self.given, self.cut, *how) for key, each in matrices.items()]
        for prefix, matrix in matrices.items() if self.has_bias else ():
            zeros = torch.zeros((num_experts, sum(matrix.parts)), dtype=params_dtype)
            layer.register_parameter(prefix + self.bias_name, plain_parameter(zeros, weight_loader))
        self.chooser.pending += 1

    def expert_map(self, layer: Any) -> Tensor | None:
        return None

    def serve_router(self, layer: Any) -> None:
        """Called once the experts are packed."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.stagings[0].is_released or self.chooser.skips_empty(layer, self.name, "expert layers", self.stagings):
            return
        first, (down,) = (staging.release(self.name) for staging in self.stagings)
        experts = pack_projections(first, down, self.cut)
        if self.has_bias:
            l1_bias, l2_bias = (getattr(layer, prefix + self.bias_name).data for prefix in ("w13_", "w2_"))
            experts = experts._replace(l1_bias=l1_bias, l2_bias=l2_bias)
        layer.dgjit = ExpertLayer(
            experts, self.topk, expert_map=self.expert_map(layer), options=self.settings.options, **self.arithmetic
        )
        layer.dgjit.rehearse(self.dtype, self.settings.warming)
        self.chooser.report.serve("expert layers", self.cut)
        self.serve_router(layer)
        self.chooser.count_loaded()
