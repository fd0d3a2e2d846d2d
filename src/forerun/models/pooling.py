"""How an embedding model turns a text's hidden states into one vector."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forerun.utils.arrays import Floats

# By sentence-transformers' names. Each takes a row for every token.
MODES: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1, dtype=np.float32)),
    "lasttoken": lambda rows: rows[-1],
}


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """An embedding model's settings: how a text is tokenized, and how its rows are pooled."""

    modes: tuple[str, ...]  # their vectors are concatenated
    normalises: bool = True
    max_tokens: int | None = None
    prompt: str = ""  # goes before every text
    lowercases: bool = False
    as_message: bool = False  # a text goes through the chat template
    adds_end_token: bool = False

    def pool(self, hidden_states: Floats) -> Floats:
        return np.concatenate([MODES[mode](hidden_states) for mode in self.modes])

    def finish(self, vector: Floats, dimensions: int | None, normalises: bool = False) -> Floats:
        """Keeps the first `dimensions`, and then scales to a length of 1 if the model does."""
        vector = vector[:dimensions]
        if self.normalises or normalises:
            return vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector
