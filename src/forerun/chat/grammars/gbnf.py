"""Converts llama.cpp's GBNF grammars to llguidance's Lark syntax."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

_PIECE = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\])|\#.*|\{[^{}]*+\}"""
    r"|(?P<name>[\w-]++)(?P<defined>(?=\s*+::=))?"
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def as_lark(grammar: str) -> str:
    """Converts GBNF to Lark. A grammar that is already Lark is returned unchanged.

    llguidance's converter garbles \\u escapes, and confuses names that differ in case or dashes,
    so both are rewritten first.
    """
    defined = [piece["name"] for piece in _PIECE.finditer(grammar) if piece["defined"] is not None]
    if is_lark_syntax(grammar) and "root" not in defined:
        return grammar
    names = {name: f"rule{number}" for number, name in enumerate(defined)} | {"root": "root"}

    def rewritten(piece: re.Match[str]) -> str:
        return _ESCAPE.sub(_unescaped, piece[0]) if piece["text"] else names.get(piece[0], piece[0])

    return gbnf_to_lark(_PIECE.sub(rewritten, grammar))


def _unescaped(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()  # no surrogates
