"""The errors that bad input causes. Each message is one line that names the cause."""

import os


class BrgpuError(ValueError):
    """Something that the user gave cannot be used."""


class MissingError(BrgpuError, FileNotFoundError):
    """A file or folder is not there."""


class ImageError(BrgpuError):
    """An image cannot be read."""

    def __init__(self, path: str, reason: str, passing: bool = False) -> None:
        super().__init__(path, reason, passing)
        self.path = path
        self.reason = reason
        self.passing = passing  #: whether the drive failed, and the file may be sound

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def number_from_environment(name: str, default: float) -> float:
    """A variable's value, or an error that names it."""
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise BrgpuError(f"{name} should be a number, not '{os.environ[name]}'.") from None
