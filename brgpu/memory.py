"""Whether this process may have more memory, asked before the work that needs it begins."""

from contextlib import suppress
from pathlib import Path

import numpy as np

# A container's limit, under versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def has_room(size: int) -> bool:
    """Whether the limits of this process, container and machine allow `size` more bytes."""
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            if size > int(Path(path).read_text()):
                return False
    try:
        np.empty(size, np.uint8)  # pages that are never touched cost nothing
    except MemoryError:
        return False
    return True
