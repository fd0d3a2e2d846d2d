"""The sublayers of a model whose residual is several streams side by side, as Qwen4's is."""

from dataclasses import dataclass

FINAL_GATE = "final_mix"


@dataclass(frozen=True, kw_only=True)
class StreamGate:
    """A hyper-connection: mixes the streams into a sublayer's input, and adds its output back."""

    name: str  # the prefix of the gate's roles
    hidden: int
    count: int  # streams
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
    """Adds hashed embeddings of the last two tokens, the last three and so on to the streams."""

    hidden: int
    streams: int
    width: int  # the rows of all hash heads, concatenated
    taps: int  # a convolution's kernel size; the dilation is the longest n-gram's length
    multipliers: tuple[int, ...]  # the hash's multipliers, newest token first
    sizes: tuple[int, ...]  # table rows for each hash head
    rows: int  # table rows in all, padding included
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
