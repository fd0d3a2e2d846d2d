"""A GGUF file's tokenizer, rebuilt in the form of tokenizer.json."""

import re
from typing import Any

from forerun.errors import InputError
from forerun.models.infill_markers import GGUF_NAMES, SPELLINGS, setting_for
from forerun.utils.checks import is_integer, refuse

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _word_pattern(digits: int, letters: str = r"\p{L}") -> str:
    numbers, signs = rf"\p{{N}}{{1,{digits}}}", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTIONS, f"{_LEAD}[{letters}]+", numbers, signs, _SPACES])


def _cased_word_pattern(digits: int, ending: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_LLAMA_3, _TEKKEN = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), ("tekken", "pixtral")
_DIGITS_FIRST = ("smollm", "refact")
# Pre-tokenizer patterns, by the name in the file. None is GPT-2's, which ByteLevel has built in.
_SPLITS = {
    **dict.fromkeys(("gpt-2", *_DIGITS_FIRST)),
    **dict.fromkeys((*_LLAMA_3, "smaug-bpe", "dbrx"), _word_pattern(3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _word_pattern(1)),
    **dict.fromkeys(_TEKKEN, _cased_word_pattern(1, "")),
    "qwen35": _word_pattern(1, r"\p{L}\p{M}"),
    "gpt-4o": _cased_word_pattern(3, f"{_CONTRACTIONS}?"),
}
_BEGIN_WITH_BOS = (*_LLAMA_3, *_TEKKEN)
_IGNORE_MERGES = (*_BEGIN_WITH_BOS, "smaug-bpe")

# A file lists at most a few of the tokens that end a turn, and often gives them a wrong type.
# These spellings are never ordinary text.
_END_TOKENS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *(
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
    ),
    *("<EOT>", "▁<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>"),
}
# </s> may be ordinary text: it is an HTML tag to Gemma, and to Qwen, where it is a normal token.
_END_OR_TAG = "</s>"
_MARKER = re.compile(r"<\|\w+\|>|<start_of_turn>")


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self._architecture = metadata.get("general.architecture")
        self._is_gemma = self._architecture in ("gemma3", "gemma4")
        self._tokens: list[str] = self._list("tokens", str)
        self._types: list[int] = self._per_token("token_type", int, _NORMAL)
        for names in GGUF_NAMES.values():  # a marker that the header names is never plain text
            for id in (id for id in map(self._id, names) if id is not None):
                self._types[id] = _CONTROL
        for id in self._ids(_NORMAL, _USER_DEFINED):
            if _MARKER.fullmatch(self._tokens[id]) or self._is_spelt_as_an_end(id):
                self._types[id] = _CONTROL

    def settings(self) -> dict[str, Any]:
        """The special tokens and chat templates, in the form of tokenizer_config.json."""
        named = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown"}
        ids = {key: self._id(name) for key, name in named.items()}
        ids |= {setting_for(role): self._infill_marker(role) for role in GGUF_NAMES}
        templates = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
        return {key: self._tokens[id] for key, id in ids.items() if id is not None} | {
            "chat_template": [
                {"name": name, "template": self._metadata.get(f"tokenizer.{key}")}
                for name, key in templates.items()
            ]
        }

    def end_tokens(self) -> list[int]:
        count, named = len(self._tokens), [self._id(name) for name in ("eos", "eot", "eom")]
        listed = self._list("eos_token_ids", int, [])  # written by Ollama
        spelt = [id for id in self._ids(_CONTROL) if self._is_spelt_as_an_end(id)]
        if "<|return|>" in self._tokens:  # in Harmony, <|end|> ends only a part of the answer
            spelt = [id for id in spelt if self._tokens[id] != "<|end|>"]
        return [id for id in (*named, *listed, *spelt) if id is not None and 0 <= id < count]

    def definition(self) -> dict[str, Any]:
        kind = self._get("model")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise _unsupported(f"the tokenizer {kind!r:.40}")
        parts = self._byte_level() if kind == "gpt2" else self._sentence_piece()
        parts["model"] |= {"type": "BPE", "vocab": self._by_spelling()}
        adds_bos = self._get("add_bos_token", kind != "gpt2" or self._get("pre") in _BEGIN_WITH_BOS)
        bos = self._id("bos") if adds_bos else None
        post_processor = None if bos is None else _bos_post_processor(self._tokens[bos], bos)
        return parts | {
            "version": "1.0",
            "added_tokens": self._added(),
            "post_processor": post_processor,
        }

    def _infill_marker(self, role: str) -> int | None:
        spelt = (self._tokens.index(text) for text in SPELLINGS[role] if text in self._tokens)
        return next(
            (id for id in (*map(self._id, GGUF_NAMES[role]), *spelt) if id is not None), None
        )

    def _is_spelt_as_an_end(self, id: int) -> bool:
        if self._tokens[id] == _END_OR_TAG:
            return self._types[id] != _NORMAL and not self._is_gemma
        return self._tokens[id] in _END_TOKENS

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        values = self._get(key, default)
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values[:1]):
            raise refuse(f"tokenizer.ggml.{key}", f"a list of {kind.__name__}", values)
        return list(values)

    def _per_token(self, key: str, kind: type, default: object) -> list[Any]:
        values = self._list(key, kind, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise refuse(f"the length of {key}", f"{len(self._tokens)}, as of tokens", len(values))
        return values

    def _id(self, name: str) -> int | None:
        id = self._get(f"{name}_token_id")
        return id if is_integer(id) and 0 <= id < len(self._tokens) else None

    def _ids(self, *types: int) -> list[int]:
        return [id for id, kind in enumerate(self._types) if kind in types]

    def _by_spelling(self) -> dict[str, int]:
        """Token ids by their text. Padding is left out, so that it decodes to nothing."""
        used = [id for id, kind in enumerate(self._types) if kind != _UNUSED]
        not_padding = [id for id in self._ids(_UNUSED) if not self._tokens[id].startswith("[PAD")]
        return {self._tokens[id]: id for id in sorted([*used, *not_padding], reverse=True)}

    def _added(self) -> list[dict[str, Any]]:
        # Phi-3's markers swallow the white space after them, which its file does not record.
        strips_right = self._architecture == "phi3" and self._get("model") == "llama"
        return [
            {
                "id": id,
                "content": text,
                "special": self._types[id] != _USER_DEFINED,
                "rstrip": strips_right and text not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for id in self._ids(_UNKNOWN, _CONTROL, _USER_DEFINED)
            if (text := self._tokens[id]).strip(_SPACE)
        ]

    def _byte_level(self) -> dict[str, Any]:
        name = str(self._get("pre"))
        if name not in _SPLITS:
            raise _unsupported(f"the tokenizer's way of splitting text, {name!r:.40},")
        pattern = _SPLITS[name]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[dict[str, Any]] = [to_bytes | {"use_regex": pattern is None}]
        if pattern:
            split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            steps.insert(0, {"type": "Split", **split})
        elif name in _DIGITS_FIRST:
            steps.insert(0, {"type": "Digits", "individual_digits": True})
        return {
            "normalizer": {"type": "NFC"} if "qwen" in name else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": to_bytes,
            "model": {
                "merges": self._list("merges", str, []),
                "ignore_merges": name in _IGNORE_MERGES,
            },
        }

    def _sentence_piece(self) -> dict[str, Any]:
        # Gemma's runs of spaces are stored as such, and the order of its ids is that of its merges.
        self._tokens = [_SPACE * len(t) if t and not t.strip(" ") else t for t in self._tokens]
        unknown = self._id("unknown")
        encoding: list[dict[str, Any]] = [_replace_step(" ", _SPACE)]
        decoding = [_replace_step(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._get("add_space_prefix", not self._is_gemma):
            encoding.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": encoding},
            "decoder": {"type": "Sequence", "decoders": decoding},
            "model": {
                "merges": self._listed_merges()
                if self._get("model") == "gemma4"
                else self._merges(),
                "byte_fallback": True,
                "fuse_unk": True,
                "unk_token": None if unknown is None else self._tokens[unknown],
            },
        }

    def _listed_merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._list("merges", str)]

    def _merges(self) -> list[list[str]]:
        """Derives BPE merges: every split of a token into two tokens, best-scoring token first."""
        scores = self._per_token("scores", float, 0.0)
        ids = self._by_spelling()
        ranked = sorted(ids.values())
        if not self._is_gemma:
            ranked.sort(key=scores.__getitem__, reverse=True)
        return [
            [token[:cut], token[cut:]]
            for token in map(self._tokens.__getitem__, ranked)
            for cut in range(1, min(len(token), 64))
            if token[:cut] in ids and token[cut:] in ids
        ]


def _replace_step(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _bos_post_processor(token: str, id: int) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }


def _unsupported(what: str) -> InputError:
    return InputError(f"{what} is not supported; use the model's safetensors checkpoint")
