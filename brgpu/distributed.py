"""One pass over a collection, shared out among the processes that `torchrun` started.

Rank 0 leads: it deals out items a round at a time, and gets the results back in order, so it sees
what one process would. The other ranks only serve, and write nothing.
"""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist

from brgpu.devices import Device, choose_device
from brgpu.errors import BrgpuError
from brgpu.features.batches import batch_size

T = TypeVar("T")

#: From numbered items to any number of results for each, in order, under their items' numbers.
Job = Callable[[Iterable[tuple[int, Any]]], Iterator[tuple[int, Any]]]

_PATIENCE = timedelta(days=2)  # the leader may walk a slow drive; a dead rank is noticed at once
_BATCHES_PER_ROUND = 4  # for each rank


class _Numbered(NamedTuple):
    """An item, or one of its results, with the item's place among all items."""

    number: int
    value: Any


class _Order(NamedTuple):
    """One rank's part of a round: the name of a job, and the items to give it."""

    job: str
    items: list[_Numbered]


class _Failure(NamedTuple):
    """An error on its way to the leader, in the place of a result."""

    error: Exception


class _RankLost(BrgpuError):
    """Another process has died, so no more can be sent or received."""


def _in_order(numbered: Iterable[_Numbered]) -> list[_Numbered]:
    return sorted(numbered, key=lambda item: item.number)


@contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _RankLost("Another process of this job has failed; run it again to go on.") from error


class WorkerGroup:
    """The processes that work together. Without a `group`, it is this one alone.

    Attributes:
        device: This process's device.
        size: The number of processes.
        is_leader: Whether this one calls `map`. The others call `serve`.
        jobs: What this one can do, by name. Every process sets the same names.
    """

    def __init__(self, device: torch.device, group: "dist.ProcessGroup | None" = None) -> None:
        self.device = device
        self._group = group
        self.size: int = dist.get_world_size(group) if group else 1
        self.is_leader: bool = not group or dist.get_rank(group) == 0
        self.jobs: Mapping[str, Job] = {}

    def share(self, value: T) -> T:
        """Give the leader's `value` to every rank. They get None if the leader fails first."""
        if not self._group:
            return value
        return self._scatter([value] * self.size if self.is_leader else None)

    def map(
        self, name: str, items: Iterable[Any], heavy: Callable[[Any], bool] = lambda _: False
    ) -> Iterator[tuple[int, Any]]:
        """On the leader, run a job on all ranks, and yield its results in the order of the items.

        Args:
            name: A key of `jobs`.
            items: Anything that can be pickled.
            heavy: Whether an item, such as a video, is a round's work for a rank by itself.

        Yields:
            An item's place among `items`, and one of its results.
        """
        if not self._group:
            yield from self.jobs[name](enumerate(items))
            return
        for dealt in self._rounds(items, heavy):
            orders = [_Order(name, _in_order(dealt[r :: self.size])) for r in range(self.size)]
            results = self._gather(self._run(self._scatter(orders)))
            for result in _in_order(results):
                if isinstance(result.value, _Failure):
                    raise result.value.error
                yield result

    def serve(self) -> None:
        """On any other rank, carry out the leader's orders until it is done."""
        while order := self._scatter(None):
            self._gather(self._run(order))

    def refuse(self, error: Exception) -> NoReturn:
        """In place of `serve`: answer the leader's orders with `error`, and then raise it here."""
        while self._scatter(None):
            self._gather([_Numbered(-1, _Failure(error))])
        raise error

    def _rounds(
        self, items: Iterable[Any], heavy: Callable[[Any], bool]
    ) -> Iterator[list[_Numbered]]:
        """Cut the items into rounds. Heavy ones come first, so no rank is dealt two of them."""
        most_light = _BATCHES_PER_ROUND * batch_size(self.device) * self.size
        heavy_items: list[_Numbered] = []
        light_items: list[_Numbered] = []
        for number, item in enumerate(items):
            kind = heavy_items if heavy(item) else light_items
            kind.append(_Numbered(number, item))
            if len(heavy_items) == self.size or len(light_items) == most_light:
                yield heavy_items + light_items
                heavy_items.clear()
                light_items.clear()
        yield heavy_items + light_items

    def _run(self, order: _Order) -> list[_Numbered]:
        """Do this rank's part. An error becomes its last result, since the others are waiting."""
        results: list[_Numbered] = []
        try:
            for number, value in self.jobs[order.job](order.items):
                results.append(_Numbered(number, value))
        except (BrgpuError, OSError) as error:
            failure = _Failure(error)
        except Exception:
            failure = _Failure(RuntimeError(traceback.format_exc()))
        else:
            return results
        return [*results, _Numbered(results[-1].number if results else -1, failure)]

    def _scatter(self, values: list[Any] | None) -> Any:
        """Receive this rank's one of the `values` that the leader gives."""
        received: list[Any] = [None]
        with _noticing_lost_ranks():
            dist.scatter_object_list(received, values, group=self._group, src=0)
        return received[0]

    def _gather(self, results: list[_Numbered]) -> list[_Numbered]:
        """Send results to the leader, which gets those of all ranks. The others get none."""
        by_rank: list[list[_Numbered]] = [[]] * self.size
        with _noticing_lost_ranks():
            dist.gather_object(
                results, by_rank if self.is_leader else None, group=self._group, dst=0
            )
        return [result for part in by_rank for result in part]


def _launch(device: Device) -> torch.device:
    """Join the other processes that `torchrun` started, and return this one's device."""
    from lightning_fabric import Fabric
    from lightning_fabric.strategies.ddp import DDPStrategy

    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise BrgpuError("To run on several processes, start the program with torchrun.")
    on_this_node = int(os.environ["LOCAL_WORLD_SIZE"])
    fabric = Fabric(
        accelerator=choose_device(device).type,
        devices=on_this_node,
        num_nodes=int(os.environ["WORLD_SIZE"]) // on_this_node,
        strategy=DDPStrategy(process_group_backend="gloo", timeout=_PATIENCE),
    )
    fabric.launch()
    return fabric.device


@contextmanager
def worker_group(distributed: bool, device: Device) -> Iterator[WorkerGroup]:
    """Give this process alone or, if `distributed`, all that were started with it."""
    if not distributed:
        yield WorkerGroup(choose_device(device))
        return
    local_device = choose_device(device) if dist.is_initialized() else _launch(device)
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    workers = WorkerGroup(local_device, group)
    all_alive = True
    try:
        yield workers
    except (_RankLost, KeyboardInterrupt):
        all_alive = False
        raise
    finally:
        if workers.is_leader and all_alive:
            workers.share(None)  # this ends the others' `serve`
        dist.destroy_process_group(group)
