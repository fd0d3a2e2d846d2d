"""Runs whole batches of trees through a model, by replacing its attention function."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from forerun.backends.pytorch.device_hidden_states import copy_in_order
from forerun.backends.pytorch.plan import SPARE_SLOTS, Plan, plan_pass
from forerun.backends.segments import PagedSegment
from forerun.kv.pages import SlotPairs

_NAME = "forerun"


def new_cache(like: torch.Tensor, slots: int) -> torch.Tensor:
    """Allocates a [slots, KV heads, size] cache for tensors `like` [1, KV heads, rows, size]."""
    cache = like.new_empty((slots + SPARE_SLOTS, like.shape[1], like.shape[3]))
    cache[slots:] = 0
    return cache


def copy_kv(caches: Sequence[torch.Tensor], pairs: SlotPairs) -> None:
    for cache in caches:
        copy_in_order(cache[None], pairs)


class Pass:
    """One pass's plan, and the attention masks that its layers share."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._masks: dict[tuple[int, int, int], torch.Tensor] = {}

    def attend(
        self,
        caches: Sequence[torch.Tensor],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """Writes the new KV, and attends: [1, heads, rows, size] to [1, rows, heads, size]."""
        plan, device = self.plan, query.device
        for cache, new in zip(caches, (key, value), strict=True):
            cache[plan.written.to(device)] = new[0].transpose(0, 1)
        heads, kv_heads = query.shape[1], key.shape[1]
        results = []
        for index, group in enumerate(plan.groups):
            batch, height = group.rows.shape
            slots = group.slots.to(device).flatten()
            keys, values = (
                cache.index_select(0, slots).unflatten(0, (batch, -1)).transpose(1, 2)
                for cache in caches
            )
            # Query heads that share a KV head become extra rows, so that no key is repeated.
            queries = query[0][:, group.rows.to(device)].transpose(0, 1)
            queries = queries.reshape(batch, kv_heads, -1, query.shape[3])
            mask = self._mask(index, window, heads // kv_heads).to(device)
            attended = _attend(queries, keys, values, mask, options)
            results.append(attended.reshape(batch, heads, height, -1).transpose(1, 2).flatten(0, 1))
        return torch.cat(results)[plan.result_rows.to(device)][None]

    def _mask(self, index: int, window: int, repeats: int) -> torch.Tensor:
        key = index, window, repeats
        if key not in self._masks:
            distances = self.plan.groups[index].distances
            seen = (distances >= 0) & (distances < window) if window else distances >= 0
            self._masks[key] = seen.repeat(1, repeats, 1)[:, None]
        return self._masks[key]


class PagedRunner:
    """Runs a pass in one call of the model. With `static`, shapes are padded so that few occur."""

    def __init__(self, network: Any, slots: int, static: bool) -> None:
        self.caches: list[torch.Tensor] = []
        self.current: Pass
        self.slots = slots
        self._network, self._static = network, static
        self._picks_rows = "logits_to_keep" in inspect.signature(network.forward).parameters
        for module in network.modules():
            module.forerun_runner, module.forerun_kv = self, None
        network.set_attn_implementation(_NAME)

    def close(self) -> None:
        """Restores the network's own attention, and breaks its reference cycle with the runner."""
        for module in self._network.modules():
            module.forerun_runner = module.forerun_kv = None
        self._network.set_attn_implementation("eager")

    def __call__(self, segments: Sequence[PagedSegment]) -> torch.Tensor:
        """Returns the pass's logits."""
        plan = plan_pass(segments, self.slots, self._static, self._network.device)
        self.current = Pass(plan)
        inputs = {"input_ids": plan.tokens, "position_ids": plan.positions, "use_cache": False}
        if self._picks_rows:
            logits: torch.Tensor = self._network(**inputs, logits_to_keep=plan.outputs).logits[0]
        else:
            logits = self._network(**inputs).logits[0, plan.outputs]
        return logits.float()


def _window(module: Any, options: dict[str, Any]) -> int:
    if "sliding_window" in options:
        return int(options["sliding_window"] or 0)
    kinds = getattr(getattr(module, "config", None), "layer_types", None)
    slides = kinds and kinds[module.layer_idx] == "sliding_attention"
    return int(module.config.sliding_window) if slides else 0


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    runner: PagedRunner = module.forerun_runner
    if module.forerun_kv is None:
        module.forerun_kv = new_cache(key, runner.slots), new_cache(value, runner.slots)
        runner.caches += module.forerun_kv
    window = _window(module, options)
    return runner.current.attend(module.forerun_kv, query, key, value, window, options), None


def _attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    scale, cap, sinks = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    if cap is None and sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(queries, keys, values, mask, scale=scale)
    scores = queries.float() @ keys.float().mT * (scale or queries.shape[3] ** -0.5)
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # a sink score joins each attention head's softmax, and has no value
        by_row = sinks.reshape(keys.shape[1], -1)
        by_row = by_row.repeat_interleave(queries.shape[2] // by_row.shape[1], 1)
        total = torch.logaddexp(total, by_row[None, :, :, None].float())
    weights: torch.Tensor = (scores - total).exp()
    return weights.to(values.dtype) @ values


transformers.AttentionInterface.register(_NAME, _attention)
