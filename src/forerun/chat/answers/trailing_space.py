"""White space at the end of a text that is still arriving."""


class TrailingSpace:
    """Beside a marker, white space is layout. So it waits here until text follows it."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def hold(self, text: str) -> str:
        """What is certain now: all that has come, but for the white space at its end."""
        words = text.rstrip()
        certain = self.take() + words if words else ""
        self._pieces.append(text[len(words) :])
        return certain

    def take(self) -> str:
        space, self._pieces = "".join(self._pieces), []
        return space
