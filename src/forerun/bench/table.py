"""The cells of `bench`'s table, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from forerun.bench.findings import has_drafter

# Each row's cells, by their headings.
Table: TypeAlias = list[dict[str, str]]


def two_decimals(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def category_table(results: Mapping[str, Any]) -> Table:
    cells = _off_and_on if has_drafter(results) else _plain
    return [
        {"Category": row["category"], "Runs": str(row["prompts"])} | cells(row)
        for row in (*results["categories"], results["overall"])
    ]


def _plain(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Tokens/s": f"{row['plain_tokens_per_second']:.1f}",
        "First token (s)": two_decimals(row["plain_first_token_seconds"]),
    }


def _off_and_on(row: Mapping[str, Any]) -> dict[str, str]:
    accepted = [f"{share * 100:.0f}" for share in row["acceptance_by_position"]] + ["-"] * 3
    return {
        "Tok/s off": f"{row['plain_tokens_per_second']:.1f}",
        "Tok/s on": f"{row['tokens_per_second']:.1f}",
        "Speed-up": two_decimals(row["speedup"]),
        "Least": two_decimals(row["lowest_speedup"]),
        "Most": two_decimals(row["highest_speedup"]),
        "Tokens a pass": two_decimals(row["tokens_per_pass"]),
        **{f"{nth} kept (%)": accepted[at] for at, nth in enumerate(("1st", "2nd", "3rd"))},
        "First token off (s)": two_decimals(row["plain_first_token_seconds"]),
        "First token on (s)": two_decimals(row["first_token_seconds"]),
        "Same text": "yes" if row["identical"] else "NO",
    }


def load_table(results: Mapping[str, Any]) -> Table:
    return [
        {
            "Side": side["name"],
            "Clients": str(level["clients"]),
            "Requests": str(level["requests"]),
            "Tokens/s": f"{side['tokens_per_second']:.1f}",
            "Ratio to the first": two_decimals(side["ratio"]) if index else "-",
            "First token (s)": two_decimals(side["first_token_seconds"]),
            "Prompt tokens": f"{side['prompt_tokens'] / level['requests']:.0f}",
            "Cached tokens": f"{side['cached_tokens'] / level['requests']:.0f}",
            "Same text": ("yes" if level["identical"] else "no") if index else "-",
        }
        for level in results["levels"]
        for index, side in enumerate(level["sides"])
    ]


def setup_line(results: Mapping[str, Any]) -> str:
    if "servers" in results:
        return "; ".join(f"{server['model']} at {server['url']}" for server in results["servers"])
    return f"{results['model']}, {results['backend']}, {results['threads']} threads"
