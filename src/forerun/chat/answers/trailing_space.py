"""White space at the end of a text that is still arriving."""


class TrailingSpace:
    """Holds back trailing white space until text follows, since before a marker it is layout."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def hold(self, text: str) -> str:
        """Takes more text, and releases everything held except the white space at its end."""
        words = text.rstrip()
        certain = self.take() + words if words else ""
        self._pieces.append(text[len(words) :])
        return certain

    def take(self) -> str:
        space, self._pieces = "".join(self._pieces), []
        return space
