"""What the modules share, and warming a model from those that it really has."""

from dataclasses import replace

import torch

from .._errors import InvalidError
from .._options import DEFAULT, Options


class Layer(torch.nn.Module):
    """A module that `warmup` finds. `options` go to each of its calls."""

    def __init__(self, options: Options = DEFAULT) -> None:
        super().__init__()
        self.options = options

    def hold(self, **members: torch.Tensor | torch.nn.Module | None) -> None:
        """Registers each, so that it moves and is saved with the model."""
        for name, member in members.items():
            if isinstance(member, torch.nn.Parameter | torch.nn.Module):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        """Makes the calls of a forward pass on a few tokens of `dtype`, with these options."""
        raise NotImplementedError


def warming(options: Options, max_tokens: int) -> Options:
    """With these, a call runs nothing, and loads all that it needs for 1 to `max_tokens` tokens."""
    if max_tokens < 1:
        raise InvalidError(f"max_tokens = {max_tokens}: must be at least 1")
    return replace(options, launch=False, prepare_rows=max_tokens)


def warmup(model: torch.nn.Module, max_tokens: int = 8192, dtype: torch.dtype = torch.bfloat16) -> int:
    """Compiles and loads every kernel that the model's dgjit layers need for up to `max_tokens` tokens of `dtype`.

    It runs nothing, and returns how many layers it found.
    """
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    for layer in layers:
        layer.rehearse(dtype, warming(layer.options, max_tokens))
    return len(layers)
