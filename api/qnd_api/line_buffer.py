"""A stream's bytes as lines of text, whatever they are."""

# Longer ones come in pieces, so that a task that never ends its line cannot fill the memory.
MAX_LINE_BYTES = 16 * 1024 * 1024


class LineBuffer:
    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[str]:
        """The lines that this data completes."""
        self._rest += data
        if b"\n" not in data:
            return self.finish() if len(self._rest) > MAX_LINE_BYTES else []
        *lines, self._rest = self._rest.split(b"\n")
        return [line.decode(errors="replace") for line in lines]

    def finish(self) -> list[str]:
        """The last line, if it has no end."""
        rest, self._rest = self._rest, bytearray()
        return [rest.decode(errors="replace")] if rest else []
