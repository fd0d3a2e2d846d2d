"""The result of a pass that ran on a GPU. Only a few numbers for each row go to the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.backends.pass_result import (
    ByRow,
    Draw,
    Logprobs,
    Ranking,
    RowSampler,
    Scorer,
    Scoring,
    check_allowed,
    check_finite,
)
from forerun.backends.pytorch import device_scores
from forerun.backends.pytorch.device_scores import Summariser, column
from forerun.backends.pytorch.devices import on_device, synchronize, upload
from forerun.errors import GenerationError
from forerun.utils.arrays import Array

# Top raw logits that every summary holds. Drafters that learn from the target read no more.
_MIN_RAW_COUNT = 4
_UNSCORED = Scoring()


class _Table:
    """A float32 tensor that is queued for the host, and its rows once they have been copied."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.rows: list[list[float]] | None = None


class _Summary(NamedTuple):
    """Where the `Summariser` has put one row, and the lengths of that row's two rankings."""

    table: _Table
    table_row: int
    ranked_count: int
    raw_count: int


class DeviceResult:
    """A `PassResult` in torch."""

    def __init__(
        self, logits: Tensor, states: Array = None, summarise: Summariser = device_scores.summarise
    ) -> None:
        self.logits, self.hidden_states, self._summarise = logits, states, summarise
        self._pending: list[_Table] = []
        self._has_run = False
        self._summaries: dict[int, _Summary] = {}
        # By row, where to read a token that `rank` did not pick, and its logit.
        self._chosen: dict[int, tuple[_Table, int]] = {}

    def wait(self) -> None:
        if self._pending:
            self._fetch()
        elif not self._has_run:
            synchronize(self.logits.device)
            self._has_run = True

    def resized(self, width: int) -> "DeviceResult":
        if (missing := width - self.logits.shape[1]) == 0:
            return self
        logits = torch.nn.functional.pad(self.logits, (0, missing), value=-math.inf)
        return DeviceResult(logits, self.hidden_states, self._summarise)

    def top_k(self, rows: Sequence[int], count: int) -> list[Ranking]:
        self._ensure_summaries(rows, count)
        return [self._raw_ranking(row)[:count] for row in rows]

    def rank(self, scorers: Mapping[int, Scorer], count: int) -> ByRow[Ranking]:
        """Queues each row's best tokens after its scorer's adjustments. `top_k` is raw."""
        scorings, errors = self._scorings(scorers)
        self._summarise_rows(scorings, count)
        summaries = self._summaries.copy()

        def ranking(row: int) -> Ranking:
            if row in errors:
                raise errors[row]
            table, index, ranked_count, _ = summaries[row]
            values = self._read(table, index)
            check_finite(values[0])
            check_allowed(values[2 + ranked_count])
            return _ranking(values[2 : 2 + 2 * ranked_count])

        return ranking

    def draw(self, samplers: Mapping[int, RowSampler]) -> ByRow[Draw]:
        rows, check, q = self._distributions(
            {row: sampler.scorer for row, sampler in samplers.items()}
        )
        if rows:
            tokens = device_scores.drawn(q, column((samplers[row].uniform() for row in rows), q))
            table = self._queue_for_host(torch.cat([tokens.float(), q.gather(1, tokens)], 1))

        def drawn(row: int) -> Draw:
            check(row)
            token, chance = self._read(table, rows[row])
            return Draw(int(token), chance, q[rows[row]])

        return drawn

    def judge(self, guesses: Mapping[int, tuple[RowSampler, Draw]]) -> ByRow[int]:
        """Rejection sampling: each row's guess if accepted, else a draw from the residual."""
        rows, check, p = self._distributions(
            {row: sampler.scorer for row, (sampler, _) in guesses.items()}
        )
        if rows:
            samplers, draws = zip(*(guesses[row] for row in rows), strict=True)
            q = torch.stack([torch.as_tensor(draw.q, dtype=p.dtype).to(p.device) for draw in draws])
            guess = column((draw.token for draw in draws), p, torch.int64)
            first, second = (
                column((sampler.uniform() for sampler in samplers), p) for _ in range(2)
            )
            residual = (p - q).clamp(min=0)
            # The residual is all zero only if p and q differ by rounding alone.
            mass = residual.sum(1, True)
            resampled = device_scores.drawn(torch.where(mass > 0, residual / mass, p), second)
            accepted = first * q.gather(1, guess) < p.gather(1, guess)
            self._queue_chosen_logits(list(rows), torch.where(accepted, guess, resampled))
        chosen = self._chosen.copy()

        def successor(row: int) -> int:
            check(row)
            return int(self._read(*chosen[row])[0])

        return successor

    def logprobs(self, tokens: Mapping[int, int], count: int) -> ByRow[Logprobs]:
        logits = {row: self._known_logit(row, token) for row, token in tokens.items()}
        self._ensure_summaries(list(tokens), count)
        if unknown := [row for row, logit in logits.items() if logit is None]:
            self._queue_chosen_logits(
                unknown, column((tokens[row] for row in unknown), self.logits, torch.int64)
            )
        chosen = self._chosen.copy()

        def of_row(row: int) -> Logprobs:
            total = check_finite(self._read(*self._summaries[row][:2])[0])
            if (logit := logits[row]) is None:
                logit = self._read(*chosen[row])[1]
            top = self._raw_ranking(row)[:count]
            return Logprobs(logit - total, [(token, value - total) for token, value in top])

        return of_row

    def _scorings(
        self, scorers: Mapping[int, Scorer]
    ) -> tuple[dict[int, Scoring], dict[int, GenerationError]]:
        scorings, errors, width = {}, {}, self.logits.shape[1]
        for row, scorer in scorers.items():
            try:
                scorings[row] = scorer(width)
            except GenerationError as error:
                errors[row] = error
        return scorings, errors

    def _summarise_rows(self, scorings: Mapping[int, Scoring], count: int) -> Tensor | None:
        """Queues the rows' summaries. Returns their adjusted logits, or None if none changed."""
        if not scorings:
            return None
        rows, row_scorings, width = list(scorings), list(scorings.values()), self.logits.shape[1]
        count = min(count, width)
        raw_count = min(
            max(_MIN_RAW_COUNT, *(scoring.alternatives for scoring in row_scorings)), width
        )
        with on_device(self.logits.device):
            scores = device_scores.adjusted(self.logits, rows, row_scorings)
            table = self._queue_for_host(
                self._summarise(self.logits, rows, scores, row_scorings, count, raw_count)
            )
        for index, row in enumerate(rows):
            self._summaries[row] = _Summary(table, index, count, raw_count)
        return scores

    def _ensure_summaries(self, rows: Sequence[int], count: int) -> None:
        """Makes sure that each row's summary has its `count` best logits."""
        known, count = self._summaries, min(count, self.logits.shape[1])
        missing = (row for row in rows if row not in known or known[row].raw_count < count)
        self._summarise_rows(dict.fromkeys(missing, _UNSCORED._replace(alternatives=count)), 1)

    def _distributions(
        self, scorers: Mapping[int, Scorer]
    ) -> tuple[dict[int, int], Callable[[int], None], Tensor]:
        """Computes each row's sampling distribution.

        Returns each row's index into the probabilities (a row whose scorer failed has none), a
        function that raises a row's error, and the probabilities.
        """
        scorings, errors = self._scorings(scorers)
        scores = self._summarise_rows(scorings, 1)
        summaries = self._summaries.copy()

        def check(row: int) -> None:
            if row in errors:
                raise errors[row]
            values = self._read(*summaries[row][:2])
            check_finite(values[0])
            check_allowed(values[3])

        if not scorings:
            return {}, check, self.logits
        if scores is None:
            scores = self.logits.index_select(0, upload(list(scorings), self.logits.device))
        chances = device_scores.distributions(scores, list(scorings.values()))
        return {row: index for index, row in enumerate(scorings)}, check, chances

    def _queue_chosen_logits(self, rows: Sequence[int], tokens: Tensor) -> None:
        logits = self.logits[upload(rows, tokens.device)[:, None], tokens]
        table = self._queue_for_host(torch.cat([tokens.float(), logits], 1))
        self._chosen |= {row: (table, index) for index, row in enumerate(rows)}

    def _known_logit(self, row: int, token: int) -> float | None:
        if row in self._chosen and (pair := self._read(*self._chosen[row]))[0] == token:
            return pair[1]
        if row in self._summaries and (values := self._read(*self._summaries[row][:2]))[2] == token:
            return values[1]
        return None

    def _raw_ranking(self, row: int) -> Ranking:
        table, index, ranked_count, _ = self._summaries[row]
        return _ranking(self._read(table, index)[2 + 2 * ranked_count :])

    def _queue_for_host(self, values: Tensor) -> _Table:
        self._pending.append(_Table(values))
        return self._pending[-1]

    def _read(self, table: _Table, index: int) -> list[float]:
        if table.rows is None:
            self._fetch()
        assert table.rows is not None
        return table.rows[index]

    def _fetch(self) -> None:
        """Copies all pending tables to the host, with a single synchronisation."""
        tables = [table.values.view(-1) for table in self._pending]
        values = (tables[0] if len(tables) == 1 else torch.cat(tables)).cpu().numpy()
        for table in self._pending:
            table.rows = values[: table.values.numel()].reshape(table.values.shape).tolist()
            values = values[table.values.numel() :]
        self._pending, self._has_run = [], True


def _ranking(values: Sequence[float]) -> Ranking:
    """Decodes a list of tokens followed by their scores. Token ids are exact in float32."""
    pairs = zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True)
    return [(int(token), score) for token, score in pairs if score > -math.inf]
