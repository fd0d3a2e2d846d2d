"""A request's options and progress, and what committing a token does to it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from forerun.backends.pass_result import Logprobs
from forerun.engine.acceptance_counts import AcceptanceCounts
from forerun.engine.results import Chunk, Completion, FinishReason, Stats, TokenLogprob
from forerun.models.pooling import Pooling
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Forcing, Restrictions, Sampler
from forerun.speculation.draft import TARGET, Draft, PrivateScope, TokenSequence
from forerun.text.channels import Channels
from forerun.text.detokenizer import Detokenizer
from forerun.text.stop_strings import ReasoningMarkers, StopStrings
from forerun.text.tokenizer import Tokenizer
from forerun.utils.arrays import Floats

if TYPE_CHECKING:
    from forerun.sampling.grammar import Grammar

_ids = itertools.count()


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """What a request may ask for beyond its sampling parameters."""

    choice: int = 0  # requests that differ only in this sample independently
    grammar: "Grammar | None" = None
    allowed_tokens: frozenset[int] | None = None  # the only tokens that may be sampled
    suppressed: frozenset[int] = frozenset()  # tokens that the model's config rules out
    stop_tokens: frozenset[int] = frozenset()  # extra end tokens, even with `ignore_eos`
    min_tokens: int = 0  # before any end token or stop string
    forcing: Forcing | None = None  # such as the end of reasoning that has used its budget
    reasoning: ReasoningMarkers | None = None  # stop strings do not count between these
    channels: Channels | None = None  # output channels, which the text spells as tags
    keeps_stop: bool = False  # the text ends with its stop string, not before it
    shows_controls: bool = False  # the text spells control tokens
    keeps_logprobs: bool = True  # for the completion, and not only in each chunk
    draft_tokens: int | None = None  # a fixed draft length, whatever the engine's own setting
    scores_prompt: bool = False  # logprobs for the prompt's tokens too
    pooling: Pooling | None = None  # the request is for its prompt's embedding
    # For measurements: statistics and drafters behave as if the target had no prefix cache.
    ignores_cache_hits: bool = False


DEFAULT_OPTIONS = RequestOptions()


@dataclass(eq=False)
class Client:
    """The requests that arrived together, such as the choices of one API request."""

    turn: int = 0  # when it arrived or last had a request admitted. The lowest goes first
    overtaken: int = 0  # requests admitted ahead of it while it waited for KV pages


class PromptProgress(NamedTuple):
    """How far a prompt has been prefilled, under llama.cpp's names."""

    total: int
    cache: int
    processed: int  # including the cached tokens
    time_ms: int  # since the request left the queue


class Request:
    """One answer being generated. Its `events` get a chunk for each token, or an error.

    A `leader` is an earlier choice for the same prompt, which prefills and scores the prompt for
    both.
    """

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
        escaped: Sequence[int] = (),
        options: RequestOptions = DEFAULT_OPTIONS,
        leader: "Request | None" = None,
    ) -> None:
        ends = options.stop_tokens if params.ignore_eos else end_tokens | options.stop_tokens
        rules = Restrictions(
            options.grammar,
            options.allowed_tokens,
            options.min_tokens,
            ends,
            options.forcing,
            options.suppressed,
        )
        # The scope of the target's prefixes, even if the sequence is isolated.
        self.scope = params.cache_salt if params.cache_prompt else PrivateScope()
        self.sequence = TokenSequence(
            id=next(_ids),
            tokens=list(prompt),
            prompt_length=len(prompt),
            sampler=Sampler(params, prompt, options.choice, rules),
            end_tokens=ends,
            prediction=prediction,
            escaped=escaped,
            draft_tokens=options.draft_tokens,
            scope=self.scope,
        )
        self.max_length = min(len(prompt) + (params.max_tokens or context), context)
        self.client = Client()  # replaced when an engine queues the request
        self.computed = 0  # leading tokens whose KV the target has committed
        self.stats = Stats(prompt_tokens=len(prompt))
        self.events: deque[Chunk | Exception] = deque()
        self.ended = self.failed = False
        self._counts_cached = not options.ignores_cache_hits
        self.counts = AcceptanceCounts()
        # From the second token on.
        self.prompt_logprobs: list[TokenLogprob] = leader.prompt_logprobs if leader else []
        self.grammar, self.pooling = options.grammar, options.pooling
        self.embedding: Floats | None = None  # with `pooling`, once the prompt is prefilled
        self.annotate: Callable[[Chunk], Chunk] = lambda chunk: chunk  # for the chat layer to set

        self._to_score = len(prompt) - 1 if options.scores_prompt else 0
        self._tokenizer = tokenizer
        self._options, self._leader = options, leader
        self._stops = (
            StopStrings(params.stop, options.reasoning, options.keeps_stop) if params.stop else None
        )
        self._stream = Detokenizer(
            tokenizer,
            prompt if continues_prompt else (),
            self._stops,
            options.shows_controls,
            options.channels,
        )
        self._pieces: list[str] = []
        self.alternatives = params.logprobs  # top logprobs per token, or None for no logprobs
        self._logprobs: list[TokenLogprob] = []
        self._created = time.perf_counter()
        self._admitted: float | None = None

    @property
    def uncomputed(self) -> int:
        return len(self.sequence.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.uncomputed == 1 and self.stats.completion_tokens > 0

    @property
    def progress(self) -> PromptProgress:
        stats, now = self.stats, time.perf_counter()
        total = stats.prompt_tokens
        processed = total if stats.completion_tokens else min(self.computed, total)
        milliseconds = round(1000 * (now - (self._admitted or now)))
        return PromptProgress(total, min(stats.cached_tokens, processed), processed, milliseconds)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if any."""
        return self._stops.found if self._stops else None

    @property
    def awaits_leader(self) -> bool:
        leader = self._leader
        return bool(leader and not (leader.ended or leader.stats.completion_tokens))

    @property
    def has_mask(self) -> bool:
        """Whether the grammar's next mask is ready, or there is no grammar. May wait briefly."""
        state = self.sequence.sampler.grammar
        return state is None or state.ready

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. Cached KV is usable only before it."""
        scored = len(self.prompt_logprobs)
        return scored if scored < self._to_score else len(self.sequence.tokens) - 1

    def vector(self, dimensions: int | None, normalises: bool = False) -> Floats:
        """The finished embedding, as `Pooling.finish` gives it."""
        assert self.pooling
        assert self.embedding is not None
        return self.pooling.finish(self.embedding, dimensions, normalises)

    def skip_to(self, computed: int) -> None:
        """Records that the KV of the first `computed` tokens was found in a cache."""
        self._admitted = self._admitted or time.perf_counter()
        if self._counts_cached:
            self.stats.cached_tokens += computed - self.computed
            self.sequence.cached = self.stats.cached_tokens
        self.computed = computed

    def preempt(self) -> None:
        """Stops counting cache hits, since after preemption they are the request's own work."""
        self._counts_cached = False

    def unscored(self, rows: range) -> dict[int, int]:
        """Pairs the rows from `first_output` on with the tokens of the prompt that follow them."""
        first = len(self.prompt_logprobs) + 1
        return dict(zip(rows, self.sequence.tokens[first : first + len(rows)], strict=True))

    def score(self, logprobs: Logprobs) -> None:
        """Records the logprobs of the prompt's next unscored token."""
        token = self.sequence.tokens[len(self.prompt_logprobs) + 1]
        self.prompt_logprobs.append(self._logprob(token, logprobs))

    def begin_round(self, draft: Draft) -> None:
        self.stats.target_passes += 1
        self.stats.drafted_tokens += len(draft.rows) - 1

    def commit(self, token: int, logprobs: Logprobs | None, draft: Draft, after: int) -> Chunk:
        """Appends the token that follows the node `after`."""
        guess = draft.selected_child(after, token)
        rejected = draft.best_branch(after) if guess is None else []
        self.sequence.tokens.append(token)
        self.sequence.sampler.commit(token)
        self._count(guessed=guess is not None)
        logprob = logprobs and self._logprob(token, logprobs)
        if logprob and self._options.keeps_logprobs:
            self._logprobs.append(logprob)

        is_end = token in self.sequence.end_tokens
        may_stop = self.stats.completion_tokens > self._options.min_tokens
        piece = "" if is_end else self._stream.push(token, may_stop)
        last = is_end or self._stream.stopped or len(self.sequence.tokens) >= self.max_length
        if last:
            piece += self._stream.finish(cut=not is_end)
        self._pieces.append(piece)
        reason: FinishReason = "stop" if is_end or self._stream.stopped else "length"
        completion = self._completion(reason) if last else None
        if last:
            self.ended = True
        chunk = Chunk(
            text=piece,
            token_id=token,
            logprob=logprob,
            origin=TARGET if guess is None else draft.origins[guess],
            refused=self._tokenizer.decode(rejected, keep_special=True) if rejected else "",
            completion=completion,
            index=self._options.choice,
        )
        return self.annotate(chunk)

    def fail(self, error: Exception) -> None:
        self.failed = True
        self.events.append(error)
        self.ended = True

    def _count(self, guessed: bool) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._created
        stats.completion_tokens += 1
        stats.accepted_tokens += guessed
        if stats.completion_tokens == 1:
            stats.prefill_seconds = elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds

    def _logprob(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        def entry(token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            spelling = self._tokenizer.decode([token], keep_special=True)
            return TokenLogprob(token_id=token, token=spelling, logprob=logprob, top=top)

        top = logprobs.top[: self.alternatives or 0]
        return entry(token, logprobs.chosen, tuple(entry(*pair) for pair in top))

    def _completion(self, reason: FinishReason) -> Completion:
        return Completion(
            text="".join(self._pieces),
            token_ids=self.sequence.tokens[self.sequence.prompt_length :],
            finish_reason=reason,
            logprobs=None if self.alternatives is None else self._logprobs,
            stats=self.stats,
        )
