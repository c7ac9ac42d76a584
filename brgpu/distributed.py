"""One pass over a collection, shared out among the processes that `torchrun` started.

Rank 0 leads: it deals out items a chunk at a time, and gets the results back in order, so it sees
what one process would. The others only serve, and write nothing.
"""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from brgpu.devices import Device, choose_device
from brgpu.errors import BrgpuError
from brgpu.features.batches import batch_size

T = TypeVar("T")

#: From numbered items to any number of results for each, in order, under their items' numbers.
Job = Callable[[Iterable[tuple[int, Any]]], Iterator[tuple[int, Any]]]

_PATIENCE = timedelta(days=2)  # the leader may walk a slow drive; a dead rank is noticed at once


class WorkerGroup:
    """The processes of one job. Without a `group`, it is this one alone."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        self.device, self._group = device, group
        self.size: int = dist.get_world_size(group) if group else 1
        self.is_leader: bool = not group or dist.get_rank(group) == 0
        self.jobs: Mapping[str, Job] = {}

    def _deal(self, orders: list[Any] | None) -> Any:
        own: list[Any] = [None]
        with _explained():
            dist.scatter_object_list(own, orders, group=self._group, src=0)
        return own[0]

    def _work(self, name: str, share: list[tuple[int, Any]]) -> list[Any]:
        done: list[tuple[float, Any]] = []
        try:
            done.extend(self.jobs[name](share))
        except Exception as error:  # the others are waiting for this rank's answer
            known = isinstance(error, BrgpuError | OSError)
            failure = _Failure(error if known else RuntimeError(traceback.format_exc()))
            done.append((done[-1][0] if done else -1, failure))
        return self._gather(done)

    def _gather(self, done: list[Any]) -> list[Any]:
        results: list[Any] = [None] * self.size
        with _explained():
            dist.gather_object(done, results if self.is_leader else None, group=self._group, dst=0)
        return results

    def share(self, value: T) -> T:
        """The leader's `value`, for every rank. The others get None if the leader fails first."""
        return self._deal([value] * self.size if self.is_leader else None) if self._group else value

    def serve(self) -> None:
        """Do the leader's orders until it is done."""
        while order := self._deal(None):
            self._work(*order)

    def refuse(self, error: Exception) -> NoReturn:
        """In place of `serve`: answer the leader's orders with `error`, and then raise it here."""
        while self._deal(None):
            self._gather([(-1, _Failure(error))])
        raise error

    def _rounds(self, items: Iterable[Any], heavy: Callable[[Any], bool]) -> Iterator[list[Any]]:
        """Numbered items, the heavy ones first, and at most one of those for each rank."""
        few: list[Any] = []
        many: list[Any] = []
        for pair in enumerate(items):
            (few if heavy(pair[1]) else many).append(pair)
            if len(few) == self.size or len(many) == 4 * batch_size(self.device) * self.size:
                yield few + many
                few, many = [], []
        yield few + many

    def map(
        self, name: str, items: Iterable[Any], heavy: Callable[[Any], bool] = lambda _: False
    ) -> Iterator[tuple[int, Any]]:
        """For the leader: a job's results, each after its item's place among `items`."""
        if not self._group:
            yield from self.jobs[name](enumerate(items))
            return
        for chunk in self._rounds(items, heavy):
            shares = (
                sorted(chunk[r :: self.size], key=lambda pair: pair[0]) for r in range(self.size)
            )
            own = self._deal([(name, share) for share in shares])
            results = (pair for part in self._work(*own) for pair in part)
            for number, result in sorted(results, key=lambda pair: pair[0]):
                if isinstance(result, _Failure):
                    raise result.error
                yield number, result


class _Failure:
    def __init__(self, error: Exception) -> None:
        self.error = error


class _RankLost(BrgpuError):
    pass


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _RankLost("Another process of this job has failed; run it again to go on.") from error


def _launch(device: Device) -> torch.device:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies.ddp import DDPStrategy

    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise BrgpuError("To run on several processes, start the program with torchrun.")
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    fabric = Fabric(
        accelerator=choose_device(device).type,
        devices=here,
        num_nodes=int(os.environ["WORLD_SIZE"]) // here,
        strategy=DDPStrategy(process_group_backend="gloo", timeout=_PATIENCE),
    )
    fabric.launch()
    return fabric.device


@contextmanager
def worker_group(distributed: bool, device: Device) -> Iterator[WorkerGroup]:
    """This process alone or, if `distributed`, all that were started with it, each on its card."""
    if not distributed:
        yield WorkerGroup(choose_device(device))
        return
    own = choose_device(device) if dist.is_initialized() else _launch(device)
    workers = WorkerGroup(own, group := dist.new_group(backend="gloo", timeout=_PATIENCE))
    whole = True
    try:
        yield workers
    except (_RankLost, KeyboardInterrupt):
        whole = False
        raise
    finally:
        if workers.is_leader and whole:
            workers.share(None)  # sends the others home
        dist.destroy_process_group(group)
