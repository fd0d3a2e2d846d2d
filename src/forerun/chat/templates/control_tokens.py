"""Keeps the text of messages from becoming control tokens, whatever a template does with it.

A template may trim, cut and join texts, so looking for whole spellings in them is not enough.
Instead each bracket in them is disguised, and all control tokens in the rendered prompt are then
the template's. These are respelt as secret strings, the only spellings that our tokenizer knows.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable

import tokenizers

from forerun.chat.answers import reasoning
from forerun.chat.tools.call_syntax import NAMED, RESULT_CLOSER, RESULT_OPENER, TAGGED
from forerun.text.tokenizer import Tokenizer, token_ids

# Plain ASCII, which JSON, repr, trimming and changes of case all leave alone. "^" must come first.
_DISGUISES = {character: f"^`{number}" for number, character in enumerate("^<>[]")}
_BREAK = "^`9"  # goes inside a spelling that has no bracket, and stands for nothing

_GENERATED_MARKERS = {reasoning.OPEN, reasoning.CLOSE, *TAGGED.markers, *NAMED.markers}
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PIPE_MARKER = re.compile(r"<[|｜].*>|<.*[|｜]>")
_HTML = {"<code>", "</code>"}  # SmolLM3's template mentions them, but they are everyday text


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex for the longest of `spellings`: a trie, since there may be thousands."""

    def tree(endings: list[str], depth: int) -> str:
        if len(endings) == 1 or depth > 32:
            return f"(?:{'|'.join(map(re.escape, reversed(endings)))})"
        groups = itertools.groupby(filter(None, endings), lambda ending: ending[0])
        branches = (re.escape(c) + tree([e[1:] for e in group], depth + 1) for c, group in groups)
        return f"(?:{'|'.join(branches)}){'' if endings[0] else '?'}"

    listed = sorted(set(spellings) - {""})
    return re.compile(tree(listed, 0) if listed else "(?!)")


def _without_brackets(text: str) -> str:
    for character, disguise in _DISGUISES.items():
        text = text.replace(character, disguise)
    return text


def undisguised(text: str) -> str:
    text = text.replace(_BREAK, "")
    for character, disguise in reversed(_DISGUISES.items()):
        text = text.replace(disguise, character)
    return text


class ControlTokens:
    """A tokenizer's special tokens, and its other added tokens that mark the parts of a chat."""

    def __init__(self, tokenizer: Tokenizer, templates: Collection[str]) -> None:
        self._name, core = tokenizer.name, tokenizer.core
        added = core.get_added_tokens_decoder()
        mentioned = {marker for source in templates for marker in _MARKER.findall(source)}
        markers = (mentioned | _GENERATED_MARKERS | {RESULT_OPENER, RESULT_CLOSER}) - _HTML
        special = {token.content for token in added.values() if token.special}
        controls = special | {
            token.content
            for token in added.values()
            if token.content in markers or _PIPE_MARKER.fullmatch(token.content)
        }
        self._controls = _any_of(controls)
        self._bracketless = _any_of(
            control for control in controls if not set(control) & set("<>[]")
        )
        # A template may look for these in a text, and they make no control token.
        harmless = {marker for marker in mentioned if not self._controls.search(marker)}
        self._harmless = _any_of(map(_without_brackets, harmless))
        self._in_answers = _any_of(
            map(_without_brackets, harmless | (_GENERATED_MARKERS - special))
        )

        secret = secrets.token_hex(8)
        self._secrets = {control: f"<{secret}{number}>" for number, control in enumerate(controls)}
        self._core = tokenizers.Tokenizer(core.model)  # shared, not copied
        self._core.normalizer, self._core.pre_tokenizer = core.normalizer, core.pre_tokenizer
        respelt = {
            id: tokenizers.AddedToken(
                self._secrets.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in added.items()
        }
        self._core.add_tokens(list(respelt.values()))
        self._ids = {self._core.token_to_id(token.content): id for id, token in respelt.items()}

    def disguised(self, text: str) -> str:
        return self._disguised(text, self._harmless)

    def disguised_answer(self, text: str) -> str:
        """Disguises a past answer, but keeps the reasoning and call markers that models generate.

        A marker that is a special token, or that the answer only mentions, is still disguised.
        """
        # A marker that is cut after its bracket is not recognised, and so is disguised.
        cuts = [0, *(at + 1 for at in reasoning.mentions(text)), len(text)]
        pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
        return "".join(self._disguised(piece, self._in_answers) for piece in pieces)

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes a prompt that a template has rendered from disguised texts."""
        text = undisguised(self._controls.sub(lambda found: self._secrets[found[0]], prompt))
        ids = token_ids(self._core, text, False, self._name)
        return list(map(self._ids.get, ids, ids))

    def _disguised(self, text: str, kept: re.Pattern[str]) -> str:
        text = kept.sub(lambda found: undisguised(found[0]), _without_brackets(text))
        return self._bracketless.sub(lambda found: _BREAK.join(found[0]), text)
