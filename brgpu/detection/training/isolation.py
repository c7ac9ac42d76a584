"""Keeping what Lightning does to a process from reaching the caller of `Detector.train`."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# Lightning and torch set or delete these, as they are imported or as they train.
_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "PL_GLOBAL_SEED",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
    "TORCHINDUCTOR_CACHE_DIR",
    "USE_LIBUV",
    "WORLD_SIZE",
)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Import and run Lightning quietly, and then leave the process as it was.

    Its advice is silenced because it is about a `Trainer` that the user never sees.
    """
    with ExitStack() as stack:
        for name in _VARIABLES:
            stack.callback(_set_variable, name, os.environ.get(name))
        _set_variable("PL_GLOBAL_SEED", None)  # a `Trainer` would reseed every generator with it
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(warnings.catch_warnings())

        python_state = random.getstate()  # importing `rich`, as Lightning does, draws a number
        import pytorch_lightning  # noqa: F401  (it sets its loggers' levels as it loads)
        from lightning_fabric.utilities.warnings import PossibleUserWarning

        random.setstate(python_state)
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        try:
            yield
        except SystemExit as error:  # Lightning answers Ctrl-C by ending the program
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
