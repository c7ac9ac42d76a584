"""The errors that bad input causes. Each message is one line that names the cause."""

import os


class BrgpuError(ValueError):
    """Something that was given to brgpu cannot be used. The message is one line that says why."""


class MissingError(BrgpuError, FileNotFoundError):
    """A file or folder is not there."""


class ImageError(BrgpuError):
    """An image or a video cannot be read.

    Attributes:
        path, reason: The file, and why not.
        passing: Whether the drive failed, so that the file itself may be sound.
    """

    def __init__(self, path: str, reason: str, passing: bool = False) -> None:
        super().__init__(path, reason, passing)
        self.path = path
        self.reason = reason
        self.passing = passing

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def number_from_environment(name: str, default: float) -> float:
    """A variable's value, or an error that names it."""
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise BrgpuError(f"{name} should be a number, not '{os.environ[name]}'.") from None
