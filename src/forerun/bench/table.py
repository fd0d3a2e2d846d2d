"""The cells of `bench`'s table, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any

HEADINGS = (
    "Category",
    "Runs",
    "Tokens/s off, on",
    "Speed-up",
    "Lowest to highest",
    "Tokens a pass",
    "Accepted at 1, 2, 3 (%)",
    "First token off, on (s)",
    "Same text",
)
LOAD_HEADINGS = (
    "Side",
    "Clients",
    "Requests",
    "Tokens/s",
    "Ratio to the first",
    "First token (s)",
    "Prompt tokens, cached",
    "Same text",
)


def two_places(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def table_rows(results: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            row["category"],
            str(row["prompts"]),
            f"{row['plain_tokens_per_second']:.1f} {row['tokens_per_second']:.1f}",
            two_places(row["speedup"]),
            f"{two_places(row['lowest_speedup'])}–{two_places(row['highest_speedup'])}",
            two_places(row["tokens_per_pass"]),
            " ".join(f"{share * 100:.0f}" for share in row["acceptance_by_position"][:3]) or "-",
            f"{row['plain_first_token_seconds']:.2f} {row['first_token_seconds']:.2f}",
            "yes" if row["identical"] else "NO",
        ]
        for row in (*results["categories"], results["overall"])
    ]


def load_rows(results: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            side["name"],
            str(level["clients"]),
            str(level["requests"]),
            f"{side['tokens_per_second']:.1f}",
            two_places(side["ratio"]) if index else "-",
            two_places(side["first_token_seconds"]),
            " ".join(
                f"{side[k] / level['requests']:.0f}" for k in ("prompt_tokens", "cached_tokens")
            ),
            ("yes" if level["identical"] else "no") if index else "-",
        ]
        for level in results["levels"]
        for index, side in enumerate(level["sides"])
    ]


def setup_line(results: Mapping[str, Any]) -> str:
    if "servers" in results:
        return "; ".join(f"{one['model']} at {one['url']}" for one in results["servers"])
    return f"{results['model']}, {results['backend']}, {results['threads']} threads"
