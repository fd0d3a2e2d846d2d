"""Sizes in bytes, as users write and read them."""

import re

from forerun.utils.checks import check_integer, refuse


def parse_size(name: str, size: int | str, alternatives: str = "") -> int:
    """Reads a number of bytes, or text such as 512M, 4GB or 1.5GiB. Units are powers of 1024."""
    if not isinstance(size, str):
        return check_integer(name, size, 1)
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", size.strip().upper())
    if not found:
        raise refuse(name, f"{alternatives}a size such as 512MB or 4GB", size)
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def format_size(size: float) -> str:
    if size < 2**20:
        return f"{size / 2**10:.0f} KB"
    return f"{size / 2**30:.2f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"
