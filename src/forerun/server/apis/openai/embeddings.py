"""`/v1/embeddings`, and the part that Ollama's routes for embeddings share with it."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import blame_on, blaming, invalid
from forerun.server.apis.validation import JsonObject, read_json, validated
from forerun.server.apis.wire_format import ParsedBody, ReplyWriter, ServedModel
from forerun.utils.arrays import Floats

MAX_INPUTS = 2048  # OpenAI's limit
_FIELDS = {"prompt": "input"}

# Writes a reply in parts, from its vectors, its count of tokens, and the seconds that they took.
Format = Callable[[Sequence[Floats], int, float], Iterator[bytes]]


class EmbeddingsBody(JsonObject):
    input: Any
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool = False


def parse(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body = validated(EmbeddingsBody, read_json(data))
    return parsed(chat, body, partial(_openai_reply, served.name, body.encoding_format))


def parsed(
    chat: ChatProcessor, body: EmbeddingsBody, format: Format, normalises: bool = False
) -> ParsedBody:
    texts = body.input if isinstance(body.input, list) else [body.input]
    if chat.pooling and any(isinstance(text, int | list) for text in texts):
        raise invalid(
            "input",
            "token ids would be another tokenizer's, so send text; in LangChain, give "
            "OpenAIEmbeddings check_embedding_ctx_length=False",
        )
    if not 0 < len(texts) <= MAX_INPUTS:
        raise invalid("input", f"it must have 1 to {MAX_INPUTS} texts")
    with blaming("dimensions" if chat.pooling else "model"):
        chat.embedding_query([], body.dimensions, body.truncate)
    with blaming("input"):
        query = chat.embedding_query(texts, body.dimensions, body.truncate)
    make_writer = partial(EmbeddingsWriter, format, body.dimensions, normalises)
    return ParsedBody(chat.check(query, blame_on(_FIELDS)), False, [], _FIELDS, make_writer)


class EmbeddingsWriter(ReplyWriter):
    """Never streams."""

    def __init__(
        self,
        format: Format,
        dimensions: int | None,
        normalises: bool,
        _chat: ChatProcessor,
        choices: Sequence[Choice],
    ) -> None:
        self._format, self._dimensions, self._normalises = format, dimensions, normalises
        self._requests = [choice.request for choice in choices]

    def push(self, index: int, chunk: Chunk) -> bytes:
        return b""

    def whole(self) -> Iterator[bytes]:
        vectors = [request.vector(self._dimensions, self._normalises) for request in self._requests]
        stats = [request.stats for request in self._requests]
        seconds = max(one.prefill_seconds for one in stats)
        return self._format(vectors, sum(one.prompt_tokens for one in stats), seconds)


def _openai_reply(
    model: str, encoding: str, vectors: Sequence[Floats], tokens: int, _seconds: float
) -> Iterator[bytes]:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    about = json.dumps({"object": "list", "model": model, "usage": usage})
    yield f'{about[:-1]}, "data": ['.encode()
    for index, vector in enumerate(vectors):
        is_base64 = encoding == "base64"
        given = (
            base64.b64encode(vector.astype("<f4").data).decode() if is_base64 else vector.tolist()
        )
        item = {"object": "embedding", "index": index, "embedding": given}
        yield (", " * bool(index) + json.dumps(item)).encode()
    yield b"]}"
