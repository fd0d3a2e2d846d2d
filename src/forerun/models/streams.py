"""The blocks of a model whose residual is several streams side by side, as Qwen4's is."""

from dataclasses import dataclass

FINAL_GATE = "final_mix"


@dataclass(frozen=True, kw_only=True)
class StreamGate:
    """Mixes the streams into a block's input, and shares its result out among them."""

    name: str  # that its roles begin with
    hidden: int
    count: int
    rank: int

    @property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}_norm": (self.count * self.hidden,)}

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        width = self.count * self.hidden
        shapes = {"down": (self.rank, width), "up": (width, self.rank)}
        if self.name != FINAL_GATE:
            shapes["inject"] = self.count, width
        return {f"{self.name}_{part}": shape for part, shape in shapes.items()}


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    """Adds to the streams what a table has for the last two tokens, the last three, and so on."""

    hidden: int
    streams: int
    width: int  # of all heads' rows together
    taps: int  # of a convolution, as many tokens apart as the longest n-gram has
    multipliers: tuple[int, ...]  # of the hash, for the newest token first
    sizes: tuple[int, ...]  # of each head's part of the table
    rows: int  # of the table, padding included
    boundary: int  # the token that no n-gram looks past

    @property
    def table(self) -> tuple[int, int]:
        return self.rows, self.width // len(self.sizes)

    @property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        wide = self.streams * self.hidden
        norms = (f"ngram_{part}_norm" for part in ("key", "query", "conv"))
        return {**dict.fromkeys(norms, (wide,)), "ngram_taps": (wide, self.taps)}

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        return {
            "ngram_key": (self.streams * self.hidden, self.width),
            "ngram_value": (self.hidden, self.width),
        }
