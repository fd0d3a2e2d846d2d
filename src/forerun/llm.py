"""The Python API."""

import contextlib
import gc
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, cast, overload

import numpy as np

from forerun.chat.infill import Infill
from forerun.chat.messages import Message, Prompt, is_conversation, is_single_prompt
from forerun.chat.processor import ChatProcessor
from forerun.chat.templates.template_sandbox import hold_worker
from forerun.chat.tools.call_syntax import Tool
from forerun.config import DEFAULT_MODEL, DraftChoice, parse_config
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Completion
from forerun.errors import InputError
from forerun.runtime.runtime import Runtime, load_runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.arrays import Floats
from forerun.utils.checks import is_list, refuse
from forerun.utils.progress import delayed_progress_bar

_Tools: TypeAlias = Sequence[Tool] | None
_ToolChoice: TypeAlias = Literal["auto", "none", "required"] | Mapping[str, Any]
_BatchParams: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model and its drafter. Threads and tasks may share it; their requests are batched.

    Args:
        model: A Hugging Face hub id, a folder, or a GGUF file, as a path or as "repo:file".
        draft: The drafter: "auto" (lookup, and the drafter that should gain most), "none",
            "lookup", "self", a model, a `Drafter`, or a list of these.
        draft_tokens: "auto" sizes each round's draft for speed. A number fixes a chain's length.
        shared_lookup: Whether lookup also searches the latest answers to other requests.
        verify: "coupled" gives plain decoding's tokens, "rejection" only its distribution.
        precision: The format of the weights. Natively "auto" is q8, or a GGUF file's own. On
            PyTorch it is fp32 on the CPU, and the checkpoint's type on a GPU.
        kv_precision: "q8" keeps the KV cache in 53% of the memory, on the native backend. It
            changes the tokens a little, with speculation or without.
        context: The limit on tokens of prompt and answer together. Default: the model's own.
        threads: Default: the physical cores that this process may use, without efficiency cores.
        memory: A limit on weights and KV together, in bytes or as text such as "4GB".
        prefix_cache: A limit on the KV of earlier requests. Default: what memory has room for.
        disk_cache: Keeps long prompts for later processes: "auto", or up to a size such as "20GB".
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
        prefix_cache: int | str | None = None,
        disk_cache: bool | int | str | None = None,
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
            prefix_cache=prefix_cache,
            disk_cache=disk_cache,
            backend=backend,
            device=device,
            draft_device=draft_device,
        )
        runtime = load_runtime(config)
        self._runtime: Runtime | None = runtime
        self._release_template_worker = hold_worker(self)
        self._driver = runtime.driver()
        self._context, self._backend = runtime.target.context, runtime.target.description

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the memory, threads and processes. Unfinished and later requests raise an error."""
        self._driver.close()
        if self._runtime:
            self._runtime.finish_writing()
        self._runtime = None
        self._release_template_worker()
        gc.collect()

    @property
    def context(self) -> int:
        """The limit on tokens of prompt and answer together."""
        return self._context

    @property
    def backend(self) -> str:
        """A description of what runs the model, such as "native q8 on avx2"."""
        return self._backend

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
        progress: bool = True,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        params: _BatchParams = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
        progress: bool = True,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: _BatchParams = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
        progress: bool = True,
    ) -> Completion | list[Completion]:
        """Answers one prompt, or a list of prompts as a batch, with one `params` or one each.

        Text is a user's message, put through the chat template unless `raw` is set or the model has
        none. Token ids are used as they are, and a list of messages is a conversation. `tools` and
        `tool_choice` are as in OpenAI's API. A long batch shows its `progress` on a terminal.
        """
        requests = self._batch(prompt, params, raw, tools, tool_choice)
        last_chunks, shown = [], progress and len(requests) > 1
        with (
            delayed_progress_bar(f"{len(requests)} answers", len(requests), shown) as show,
            contextlib.closing(self._driver.run(requests)) as chunks,
        ):
            for chunk in chunks:
                if chunk.completion:
                    last_chunks.append(chunk)
                show(lambda: sum(request.ended for request in requests))
        return _collect_completions(last_chunks, prompt)

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> Completion: ...

    @overload
    async def agenerate(
        self,
        prompt: Sequence[Prompt],
        params: _BatchParams = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> list[Completion]: ...

    async def agenerate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: _BatchParams = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> Completion | list[Completion]:
        """Like `generate`, without blocking the event loop. Cancelling it cancels the requests."""
        import asyncio  # slow to import

        requests = await asyncio.to_thread(self._batch, prompt, params, raw, tools, tool_choice)
        return _collect_completions(
            [chunk async for chunk in self._driver.arun(requests) if chunk.completion], prompt
        )

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> Completion:
        """Answers a conversation: a list of {"role": ..., "content": ...}."""
        if not is_conversation(messages):
            raise refuse("messages", "a list of objects with a role and a content", messages)
        return self.generate(messages, params, tools=tools, tool_choice=tool_choice)

    def infill(
        self,
        prefix: str,
        suffix: str,
        params: SamplingParams | None = None,
        *,
        files: Mapping[str, str] | None = None,
    ) -> Completion:
        """Writes the text between `prefix` and `suffix`. `files` are other files, by name."""
        if not isinstance(files, Mapping | None):
            raise refuse("files", "a mapping from names to texts", files)
        requests = self._chat().requests(Infill(prefix, suffix, [*(files or {}).items()]), params)
        chunks = [chunk for chunk in self._driver.run(requests) if chunk.completion]
        return cast(Completion, _collect_completions(chunks, prefix))

    def embed(
        self, texts: str | Sequence[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> Floats:
        """Returns an embedding model's vector for a text, or a row for each of several texts.

        `dimensions` keeps only a vector's first numbers. A text that is too long is an error,
        unless `truncate` is set.
        """
        if not (isinstance(texts, str) or (is_list(texts) and len(texts))):
            raise refuse("texts", "a text, or a list of one or more", texts)
        chat = self._chat()
        query = chat.embedding_query(
            [texts] if isinstance(texts, str) else texts, dimensions, truncate
        )
        requests = [choice.request for choice in chat.prepare(query)]
        with delayed_progress_bar(f"{len(requests)} texts", len(requests)) as show:
            for done, _ in enumerate(self._driver.run(requests)):
                show(done)
        vectors = np.stack([request.vector(dimensions) for request in requests])
        return vectors[0] if isinstance(texts, str) else vectors

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> Generator[Chunk, None, None]:
        """Answers one prompt a token at a time. Closing the generator cancels the request."""
        return self._driver.run(self._requests(prompt, params, raw, tools, tool_choice))

    async def astream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: _Tools = None,
        tool_choice: _ToolChoice = "auto",
    ) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, without blocking the event loop."""
        import asyncio

        requests = await asyncio.to_thread(self._requests, prompt, params, raw, tools, tool_choice)
        async with contextlib.aclosing(self._driver.arun(requests)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _batch(self, prompt: Any, params: _BatchParams, *options: Any) -> list[Request]:
        prompts = [prompt] if is_single_prompt(prompt) else prompt
        all_params = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise InputError(
                f"there are {len(prompts)} prompts but {len(all_params)} SamplingParams"
            )
        pairs = zip(prompts, all_params, strict=True)
        return [request for pair in pairs for request in self._requests(*pair, *options)]

    def _requests(
        self, prompt: Prompt, params: SamplingParams | None, *options: Any
    ) -> list[Request]:
        return self._chat().requests(prompt, params, *options)

    def _chat(self) -> ChatProcessor:
        runtime = self._runtime
        self._driver.check_usable()
        assert runtime
        return runtime.chat


def _collect_completions(
    last_chunks: Iterable[Chunk], prompt: Any
) -> Completion | list[Completion]:
    """Takes each answer's completion. A prompt's further choices go into its first's `others`."""
    answers: list[Completion] = []
    for chunk in last_chunks:
        assert chunk.completion
        (answers[-1].others if chunk.index else answers).append(chunk.completion)
    return answers[0] if is_single_prompt(prompt) else answers
