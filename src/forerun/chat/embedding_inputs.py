"""Tokenizes the texts of an embedding request as sentence-transformers does."""

from collections.abc import Sequence

from forerun.chat.templates.encoder import ChatEncoder
from forerun.errors import InputError, PromptTooLong
from forerun.kv.prefix_cache import common_length
from forerun.models.pooling import Pooling
from forerun.utils.checks import check_text


def embedding_tokens(
    texts: Sequence[str], encoder: ChatEncoder, pooling: Pooling, context: int, truncate: bool
) -> list[list[int]]:
    """With `truncate`, a text that is too long loses its end, but not its closing tokens."""
    tokenizer = encoder.tokenizer
    limit = min(pooling.max_tokens or context, context - 1)

    def encode(text: str) -> list[int]:
        text = text.lower() if pooling.lowercases else text
        if pooling.as_message:
            system = [{"role": "system", "content": pooling.prompt}] * bool(pooling.prompt)
            turns = [*system, {"role": "user", "content": text}]
            return encoder.encode(turns, (), {"add_generation_prompt": False})
        end = tokenizer.end_token if pooling.adds_end_token else None
        return tokenizer.encode(pooling.prompt + text) + ([] if end is None else [end])

    def fitted(number: int, text: str) -> list[int]:
        if not check_text("a text to embed", text):
            raise InputError(f"text {number} is empty; leave it out")
        if len(tokens := encode(text[: (limit + 1) * tokenizer.max_token_length])) <= limit:
            return tokens
        if truncate:
            closing = _common_end(encode("a"), encode("b"))
            return (tokens[: max(limit - len(closing), 0)] + closing)[-limit:]
        error = PromptTooLong(f"text {number} has more than the limit of {limit} tokens; split it")
        error.tokens, error.context = len(tokens), limit
        raise error

    return [fitted(number, text) for number, text in enumerate(texts, 1)]


def _common_end(first: list[int], second: list[int]) -> list[int]:
    return first[len(first) - common_length(first[::-1], second[::-1]) :]
