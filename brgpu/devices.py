"""The entry points' choice of device."""

import logging
import os
import warnings
from functools import cache

import torch

from brgpu.errors import BrgpuError

Device = torch.device | str | None

log = logging.getLogger("brgpu")


@cache
def _usual() -> str:
    """CUDA if it works. A driver that is too old, or a card that torch does not support, fails."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                rank = int(os.environ.get("LOCAL_RANK", -1))  # torchrun's: a card each
                card = f"cuda:{rank % torch.cuda.device_count()}" if rank >= 0 else "cuda"
                torch.ones(1, device=card).sum().item()
                log.info("Using %s, through CUDA.", torch.cuda.get_device_name(card))
                return card
            fault = str(complaints[0].message) if complaints else None
        except RuntimeError as error:
            fault = str(error)
    if fault:
        log.warning("Using the CPU, because CUDA fails: %s", fault.strip().partition("\n")[0])
    else:
        log.info("Using the CPU: there is no CUDA device.")
    return "cpu"


if hasattr(os, "register_at_fork"):  # a forked child cannot use the card that its parent used
    os.register_at_fork(after_in_child=_usual.cache_clear)


def choose_device(device: Device) -> torch.device:
    """`device`, checked. None means CUDA if there is one, and else the CPU."""
    try:
        chosen = torch.device(_usual() if device is None else device)
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise BrgpuError(f"Unknown device '{device}'; use cpu, cuda or cuda:N.")
    if not torch.cuda.is_available() or (chosen.index or 0) >= torch.cuda.device_count():
        raise BrgpuError(f"There is no usable CUDA device '{device}'; use cpu.")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())
