"""One request's state, and what committing a token does to it."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence

from forerun.engine.results import Chunk, Completion, FinishReason, Stats, TokenLogprob
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler, log_probabilities
from forerun.speculation.draft import TARGET, Draft, Text
from forerun.text.stream import TextStream
from forerun.text.tokenizer import Tokenizer
from forerun.tree import Floats

_ids = itertools.count()


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        context: int,
        continues_prompt: bool,
        prediction: Sequence[int] = (),
    ) -> None:
        self.text = Text(
            id=next(_ids),
            tokens=list(prompt),
            prompt_length=len(prompt),
            sampler=Sampler(params, prompt),
            end_tokens=frozenset() if params.ignore_eos else end_tokens,
            prediction=prediction,
        )
        self.max_length = min(len(prompt) + (params.max_tokens or context), context)
        self.computed = 0  # leading tokens whose KV is in `pages`
        self.pages = self.text.pages
        self.stats = Stats(prompt_tokens=len(prompt))
        self.events: deque[Chunk | Exception] = deque()
        self.ended = False
        # By position in a block: rounds with a guess there, and rounds that accepted one.
        self.drafted_at: Counter[int] = Counter()
        self.accepted_at: Counter[int] = Counter()

        self._tokenizer = tokenizer
        self._stream = TextStream(tokenizer, prompt if continues_prompt else (), params.stop)
        self._pieces: list[str] = []
        self._alternatives = params.logprobs
        self._logprobs: list[TokenLogprob] = []
        self._created = time.perf_counter()

    @property
    def uncomputed(self) -> int:
        return len(self.text.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.uncomputed == 1 and self.stats.completion_tokens > 0

    def begin_round(self, draft: Draft) -> None:
        self.stats.target_passes += 1
        self.stats.drafted_tokens += len(draft.rows) - 1
        self.drafted_at.update(range(max(draft.depths[node] for node in draft.rows)))

    def commit(self, token: int, logits: Floats, draft: Draft, after: int) -> None:
        """Appends the token that follows the node `after`."""
        guess = draft.kept_child(after, token)
        refused = draft.best_branch(after) if guess is None else []
        if guess is not None:
            self.accepted_at[draft.depths[after]] += 1
        self.text.tokens.append(token)
        self.text.sampler.commit(token)
        self._count(guessed=guess is not None)
        logprob = self._record_logprob(token, logits)

        is_end = token in self.text.end_tokens
        piece = "" if is_end else self._stream.push(token)
        last = is_end or self._stream.stopped or len(self.text.tokens) >= self.max_length
        if last:
            piece += self._stream.finish()
        self._pieces.append(piece)
        reason: FinishReason = "stop" if is_end or self._stream.stopped else "length"
        completion = self._completion(reason) if last else None
        self.events.append(
            Chunk(
                text=piece,
                token_id=token,
                logprob=logprob,
                origin=TARGET if guess is None else draft.origins[guess],
                refused=self._tokenizer.decode(refused, keep_special=True) if refused else "",
                completion=completion,
            )
        )
        if last:
            self.ended = True

    def fail(self, error: Exception) -> None:
        self.events.append(error)
        self.ended = True

    def _count(self, guessed: bool) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._created
        stats.completion_tokens += 1
        stats.accepted_tokens += guessed
        if stats.completion_tokens == 1:
            stats.prefill_seconds = elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds

    def _record_logprob(self, token: int, logits: Floats) -> TokenLogprob | None:
        if self._alternatives is None:
            return None

        def entry(token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            spelling = self._tokenizer.decode([token], keep_special=True)
            return TokenLogprob(token_id=token, token=spelling, logprob=logprob, top=top)

        logprob, top = log_probabilities(logits, token, self._alternatives)
        self._logprobs.append(entry(token, logprob, tuple(entry(*pair) for pair in top)))
        return self._logprobs[-1]

    def _completion(self, reason: FinishReason) -> Completion:
        return Completion(
            text="".join(self._pieces),
            token_ids=self.text.tokens[self.text.prompt_length :],
            finish_reason=reason,
            logprobs=None if self._alternatives is None else self._logprobs,
            stats=self.stats,
        )
