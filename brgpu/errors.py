"""The errors that bad input causes. Each message is one line that names the cause."""


class BrgpuError(ValueError):
    """Something that the user gave cannot be used."""


class MissingError(BrgpuError, FileNotFoundError):
    """A file or folder is not there."""


class ImageError(BrgpuError):
    """An image cannot be read."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"
