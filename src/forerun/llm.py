"""The Python API."""

import os
from collections.abc import Generator, Sequence
from typing import Literal, cast, overload

from forerun.chat.messages import Message, Prompt, is_conversation, is_one_prompt
from forerun.config import DEFAULT_MODEL, DraftChoice, parse_config
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Completion
from forerun.errors import InputError
from forerun.runtime.runtime import load_runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import refuse


class LLM:
    """A loaded model and its drafter. Threads may share one; their requests run as a batch.

    Args:
        model: A Hugging Face hub id, a folder, or a GGUF file, as a path or as "repo:file".
        draft: What guesses: "auto" (lookup, and the drafter that should gain most), "none",
            "lookup", "self", a model, a `Drafter`, or a list of these.
        draft_tokens: "auto" sizes each round's guesses by what pays. A number fixes a chain.
        shared_lookup: Whether lookup also searches the latest answers to other requests.
        verify: "coupled" gives plain decoding's tokens, "rejection" only its distribution.
        precision: The format of the weights. Natively "auto" is q8, or a GGUF file's own. On
            PyTorch it is fp32 on the CPU, and the checkpoint's type on a GPU.
        kv_precision: "q8" keeps the KV cache in 56% of the memory, on the native backend. It
            changes the tokens a little, with speculation or without.
        context: The most tokens of prompt and answer together. Default: the model's own limit.
        threads: Default: the physical cores that this process may use, without efficiency cores.
        memory: A limit on weights and KV together, in bytes or as text such as "4GB".
        backend: "auto" is PyTorch if it sees a GPU or the model is not native.
        device: For PyTorch: "cpu", "mps", "cuda", or one GPU such as "cuda:1".
        draft_device: The same for draft models. Default: the target's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        draft: DraftChoice | Sequence[DraftChoice] | None = "auto",
        draft_tokens: int | Literal["auto"] = "auto",
        shared_lookup: bool = True,
        verify: Literal["coupled", "rejection"] = "coupled",
        precision: Literal["auto", "q8", "q4", "bf16", "fp16", "fp32"] = "auto",
        kv_precision: Literal["auto", "q8"] = "auto",
        context: int | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
        backend: Literal["auto", "native", "torch"] = "auto",
        device: str | None = None,
        draft_device: str | None = None,
    ) -> None:
        config = parse_config(
            model,
            draft=draft,
            draft_tokens=draft_tokens,
            shared_lookup=shared_lookup,
            verify=verify,
            precision=precision,
            kv_precision=kv_precision,
            context=context,
            threads=threads,
            memory=memory,
            backend=backend,
            device=device,
            draft_device=draft_device,
        )
        self._runtime = load_runtime(config)
        self._engine = self._runtime.engine()
        self._driver = BlockingDriver(self._engine, self._runtime.survives_fork)

    @property
    def context(self) -> int:
        """The most tokens of prompt and answer together."""
        return self._engine.target.context

    @property
    def backend(self) -> str:
        """What runs the model, in words, such as "native q8 on avx2"."""
        return self._engine.target.description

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
        single = is_one_prompt(prompt)
        prompts = cast(Sequence[Prompt], [prompt] if single else prompt)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        requests = [self._request(*pair, raw) for pair in zip(prompts, each, strict=True)]
        done = [chunk.completion for chunk in self._driver.run(requests) if chunk.completion]
        return done[0] if single else done

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Completion:
        """Answers a conversation: a list of {"role": ..., "content": ...}."""
        if not is_conversation(messages):
            raise refuse("messages", "a list of objects with a role and a content", messages)
        return self.generate(messages, params)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, raw: bool = False
    ) -> Generator[Chunk, None, None]:
        """Answers one prompt a token at a time. Closing the generator cancels the request."""
        return self._driver.run([self._request(prompt, params, raw)])

    def _request(self, prompt: Prompt, params: SamplingParams | None, raw: bool) -> Request:
        self._driver.check_usable()
        return self._runtime.chat.request(prompt, params, raw)
