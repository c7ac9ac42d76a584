"""Keeping the page's token and notes from the other users of this machine."""

import io
import logging
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from platformdirs import user_state_path

from brgpu.errors import BrgpuError

MIN_TOKEN_LENGTH = 16

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO

log = logging.getLogger("brgpu")


def _is_private(file: Path | int) -> bool:
    """Whether only this user can open a file. Windows has access lists, which are not checked."""
    info = os.stat(file)
    if os.name != "posix":
        return True
    return info.st_uid == os.geteuid() and not info.st_mode & _GROUP_AND_OTHERS


def _make_private(file: Path | int) -> None:
    """Take away others' permissions, if this user and this file system can."""
    if not _is_private(file):
        with suppress(OSError):
            os.chmod(file, stat.S_IMODE(os.stat(file).st_mode) & ~_GROUP_AND_OTHERS)


def _save_token(token: str, path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.touch(0o600)
        if not _is_private(staged):
            raise PermissionError("its file system has no private files")
        staged.write_text(token, encoding="ascii")
        staged.replace(path)


def personal_token() -> str:
    """Return this user's token, which is made on first use and kept for later servers.

    It is kept in the user's state folder, because an index may be copied or shared. A token that
    someone else could have read or written is replaced.
    """
    path = user_state_path("brgpu", appauthor=False) / "page-token"
    with suppress(OSError, UnicodeDecodeError), path.open(encoding="ascii") as file:
        token = file.read().strip()
        if _is_private(file.fileno()) and len(token) >= MIN_TOKEN_LENGTH:
            return token
    token = secrets.token_urlsafe(32)
    try:
        _save_token(token, path)
    except OSError as error:
        log.warning("This token lasts for one run, as %s cannot be written: %s.", path, error)
    return token


def protect_output(stream: TextIO) -> None:
    """Make the file behind `stream` private, if it is one, before a token is printed to it."""
    try:
        descriptor = stream.fileno()
    except io.UnsupportedOperation:  # it is held in memory
        return
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        _make_private(descriptor)
        if os.name == "posix" and os.fstat(descriptor).st_mode & (stat.S_IRGRP | stat.S_IROTH):
            raise BrgpuError(
                "The output goes to a file that other users can read, and would show them the "
                "token. Send it to a file of your own."
            )


def protect_notes(folder: Path) -> None:
    """Make the notes in `folder` private. The folder may hold other things, which are left."""
    for path in [*folder.glob("notes.sqlite*"), folder / "files"]:
        _make_private(path)
