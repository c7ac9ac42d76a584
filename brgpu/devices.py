"""The entry points' choice of device."""

import torch

from brgpu.errors import BrgpuError

Device = torch.device | str | None


def choose_device(device: Device) -> torch.device:
    """`device`, checked. None means CUDA if there is one, and else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = torch.device("meta")
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise BrgpuError(f"Unknown device '{device}'; use cpu, cuda or cuda:N.")
    if not torch.cuda.is_available() or (chosen.index or 0) >= torch.cuda.device_count():
        raise BrgpuError(f"There is no usable CUDA device '{device}'; use cpu.")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())
