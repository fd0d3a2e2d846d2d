"""The same operations on a torch tensor, so that only a few numbers leave a GPU."""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from forerun.sampling.rows_on_host import OnHost
from forerun.utils.arrays import Floats, Logits


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    return bits >> places & (1 << 64 - places) - 1


def _noise(key: int, like: torch.Tensor) -> torch.Tensor:
    """That of native/ranking.cpp, to the precision of float32."""
    bits = torch.arange(1, len(like) + 1, device=like.device) * _signed(0x9E3779B97F4A7C15)
    bits += _signed(key)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    # The distance from one keeps its precision where the noise is largest.
    below_one = (_shifted(~(bits ^ _shifted(bits, 31)), 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-below_one.clamp(max=1 - 2.0**-24)))


class OnDevice(OnHost):
    def beside(self, row: Logits, values: NDArray[Any]) -> Any:
        return torch.from_numpy(values).to(row.device)

    def copy(self, row: Logits) -> Logits:
        return row.clone()

    def where(self, condition: Any, yes: Any, no: Any) -> Logits:
        return torch.where(condition, yes, no)

    def widened(self, row: Logits, width: int) -> Logits:
        return torch.nn.functional.pad(row, (0, width - len(row)), value=-math.inf)

    def floor(self, scores: Logits, top_k: int, top_p: float, min_p: float) -> float:
        floor = float(scores.topk(top_k).values[-1]) if 0 < top_k < len(scores) else -math.inf
        if top_p < 1:
            ranked = scores.sort(descending=True).values
            reached = (ranked.exp() * (ranked >= floor)).cumsum(0)
            floor = max(floor, float(ranked[(reached < top_p * reached[-1]).sum()]))
        return max(floor, math.log(min_p)) if min_p > 0 else floor

    def top_k(self, scores: Logits, count: int, key: int | None = None) -> list[tuple[int, float]]:
        scores = scores if key is None else scores + _noise(key, scores)
        values, tokens = scores.topk(min(count, len(scores)))
        ranked = zip(tokens.tolist(), values.tolist(), strict=True)
        return [(token, score) for token, score in ranked if score > -math.inf]

    def log_total(self, logits: Logits, best: float) -> float:
        return float(logits.logsumexp(0))

    def fetched(self, row: Logits) -> Floats:
        values: Floats = row.cpu().numpy()
        return values


ON_DEVICE = OnDevice()
