"""Takes hidden states out of a transformers model while it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Taps:
    """Hooks on a model's layers, which collect their inputs."""

    def __init__(self, network: Any) -> None:
        config = network.config.get_text_config()
        self.layers, self._device = int(config.num_hidden_layers), network.device
        self._decoder = network.get_decoder()
        self.width = int(config.hidden_size)
        lists = (
            module for module in self._decoder.modules() if isinstance(module, torch.nn.ModuleList)
        )
        self._modules: Any = next((module for module in lists if len(module) == self.layers), [])
        self._found: list[list[torch.Tensor]] = []

    @contextlib.contextmanager
    def recording(self, taps: Sequence[int]) -> Iterator[None]:
        self._found = [[] for _ in taps]
        with contextlib.ExitStack() as hooks:
            for tap, found in zip(taps, self._found, strict=True):
                hooks.enter_context(self._hook(tap, found))
            yield

    def hidden_states(self, rows: int) -> torch.Tensor:
        """The hidden states from the last `recording`, as [rows, taps, width]."""
        taps = [torch.cat(found)[:rows].to(self._device, torch.float32) for found in self._found]
        return torch.stack(taps, 1)

    def _hook(self, tap: int, found: list[torch.Tensor]) -> Any:
        def before(_module: Any, arguments: Any, keywords: Any) -> None:
            found.append((arguments[0] if arguments else keywords["hidden_states"])[0].clone())

        def after(_module: Any, _arguments: Any, output: Any) -> None:
            found.append(output[0][0])

        def after_layer(_module: Any, _arguments: Any, output: Any) -> None:
            found.append((output[0] if isinstance(output, tuple) else output)[0].clone())

        if tap > self.layers:
            return self._modules[-1].register_forward_hook(after_layer)
        if tap == self.layers:
            return self._decoder.register_forward_hook(after)
        return self._modules[tap].register_forward_pre_hook(before, with_kwargs=True)
