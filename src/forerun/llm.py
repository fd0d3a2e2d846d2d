"""The Python API."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, cast, overload

import numpy as np

from forerun.assembly import Settings, assemble
from forerun.checks import check_choice, check_integer, is_integer, refuse
from forerun.defaults import DEFAULT_MODEL, MAX_DRAFT_TOKENS
from forerun.engine.driver import Driver
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Completion
from forerun.errors import InputError
from forerun.loading import Model
from forerun.machine import parse_size, physical_cores
from forerun.models.layout import PRECISIONS
from forerun.sampling.params import SamplingParams, with_defaults
from forerun.speculation.verifiers import VERIFIERS
from forerun.text.tokenizer import Message

# Text, token ids or a conversation.
Prompt = str | Sequence[int] | Sequence[Message]

_MAX_THREADS = 1024


class LLM:
    """A loaded model and its drafter. Threads may share one; their requests run as a batch.

    Args:
        model: A Hugging Face hub id or a folder.
        draft: "auto" for the family's small model if one is known, "none", or a hub id or folder.
        draft_tokens: How many tokens to guess each round, or "auto".
        verify: "coupled" gives plain decoding's tokens, "rejection" only its distribution.
        precision: The format of the weights. "auto" is q8.
        context: The most tokens of prompt and answer together. Default: the model's own limit.
        threads: Default: the physical cores that this process may use.
        memory: A limit on weights and KV together, in bytes or as text such as "4GB".
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        draft: str | os.PathLike[str] | None = "auto",
        draft_tokens: int | Literal["auto"] = "auto",
        verify: Literal["coupled", "rejection"] = "coupled",
        precision: Literal["auto", "q8", "q4", "bf16"] = "auto",
        context: int | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        check_choice("precision", precision, ["auto", *PRECISIONS])
        if not isinstance(draft, str | os.PathLike | None):
            raise refuse("draft", "auto, none, a hub id or a folder", draft)
        settings = Settings(
            draft="none" if draft is None else draft,
            draft_tokens=None
            if draft_tokens == "auto"
            else check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS),
            verify=check_choice("verify", verify, VERIFIERS),
            precision="q8" if precision == "auto" else precision,
            context=None if context is None else check_integer("context", context, 2),
            threads=physical_cores()
            if threads is None
            else check_integer("threads", threads, 1, _MAX_THREADS),
            memory=None if memory is None else parse_size("memory", memory),
        )
        self._model = Model(model)
        self._defaults = self._model.sampling_defaults()
        self._end_tokens = self._model.end_tokens()
        self._engine = assemble(self._model, settings)
        self._driver = Driver(self._engine)

    @property
    def context(self) -> int:
        """The most tokens of prompt and answer together."""
        return self._engine.target.context

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, params: SamplingParams | None = None, *, raw: bool = False
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        raw: bool = False,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        raw: bool = False,
    ) -> Completion | list[Completion]:
        """Answers one prompt, or a list of prompts as a batch, with one `params` or one each.

        Text is a user's message, put through the chat template unless `raw` is set or the model has
        none. Token ids are used as they are, and a list of messages is a conversation.
        """
        single = _is_one_prompt(prompt)
        prompts = cast(Sequence[Prompt], [prompt] if single else prompt)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        requests = [self._request(*pair, raw) for pair in zip(prompts, each, strict=True)]
        done = [chunk.completion for chunk in self._driver.run(requests) if chunk.completion]
        return done[0] if single else done

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Completion:
        """Answers a conversation: a list of {"role": ..., "content": ...}."""
        if not _is_conversation(messages):
            raise refuse("messages", "a list of objects with a role and a content", messages)
        return self.generate(messages, params)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, raw: bool = False
    ) -> Generator[Chunk, None, None]:
        """Answers one prompt a token at a time. Closing the generator cancels the request."""
        return self._driver.run([self._request(prompt, params, raw)])

    def _request(self, prompt: Prompt, params: SamplingParams | None, raw: bool) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        tokenizer, highest = self._model.tokenizer, self._engine.target.vocabulary - 1
        if isinstance(prompt, str) and not raw and tokenizer.template:
            prompt = [{"role": "user", "content": prompt}]
        tokens = self._encode(prompt)
        if not tokens:
            raise InputError("the prompt is empty; give at least one token")
        if len(tokens) >= self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        for token in params.logit_bias:
            check_integer("a token id in logit_bias", token, 0, highest)
        return Request(
            [check_integer("a token id in the prompt", token, 0, highest) for token in tokens],
            with_defaults(params, self._defaults),
            tokenizer=tokenizer,
            end_tokens=self._end_tokens,
            context=self.context,
            continues_prompt=not _is_conversation(prompt),
        )

    def _encode(self, prompt: Any) -> list[int]:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return tokenizer.encode(prompt)
        if _is_conversation(prompt):
            self._check_characters(sum(len(str(message.get("content"))) for message in prompt))
            return tokenizer.encode_chat(prompt)
        if not _is_list(prompt):
            raise refuse("a prompt", "text, token ids or messages", prompt)
        return list(prompt)

    def _check_characters(self, count: int) -> None:
        """Refuses what cannot possibly fit before spending seconds on tokenising it."""
        if count > self.context and count > self.context * self._model.tokenizer.longest_token:
            raise self._too_long(f"{count} characters")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt has {size}, which leaves no room for an answer in a context of "
            f"{self.context} tokens; shorten it"
            + (", or raise --context" if self.context < self._model.spec.context else "")
        )


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_conversation(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and all(isinstance(one, Mapping) for one in value)


def _is_one_prompt(value: Any) -> bool:
    return not _is_list(value) or _is_conversation(value) or any(map(is_integer, value[:1]))
