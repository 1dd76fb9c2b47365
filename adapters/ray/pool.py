"""Running a stage on a Ray cluster."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, ParamSpec, TypeVar

from asyncpipe import arguments
from asyncpipe.adapters.ray.cluster import running_ray
from asyncpipe.bridge.pools.external import Cluster

P = ParamSpec("P")
T = TypeVar("T")


class RayPool(Cluster):
    """An executor whose calls are Ray tasks: `pipe.map(fn, executor=RayPool())`.

    `workers` tasks run at a time, by default as many as the cluster has room for now. `options` are
    those of `ray.remote`, such as `num_gpus=0.25`.
    """

    def __init__(self, workers: int | None = None, **options: Any) -> None:
        ray = running_ray("RayPool")
        # A lost task is run again sample by sample, so that the one that kills a worker is found.
        self._options = {"num_cpus": 1, "max_retries": 0, **options}
        self._max_workers = arguments.positive_or_none("workers", workers) or self._capacity(ray)
        errors = ray.exceptions
        self.lost = (
            errors.WorkerCrashedError,
            errors.LocalRayletDiedError,
            errors.NodeDiedError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
        )
        self._task  # noqa: B018  Built now, so that wrong options raise here.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        running_ray("RayPool")
        future: Future[T] = self._task.remote(fn, *args, **kwargs).future()
        return future

    def share(self, data: bytes) -> Any:
        return running_ray("RayPool").put(data)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_task"}

    @cached_property
    def _task(self) -> Any:
        return running_ray("RayPool").remote(**self._options)(_call)

    def _capacity(self, ray: Any) -> int:
        needs = {"CPU": self._options["num_cpus"], "GPU": self._options.get("num_gpus")}
        needs |= self._options.get("resources") or {}
        has = ray.cluster_resources()
        fits = [has.get(name, 0) / amount for name, amount in needs.items() if amount]
        if (count := int(min(fits, default=has.get("CPU", 1)))) < 1:
            wanted = {name: amount for name, amount in needs.items() if amount}
            raise ValueError(
                f"The cluster has no room for a task that needs {wanted}. If it is going to grow, "
                "say how many tasks to ask for: RayPool(workers=...)."
            )
        return count


def _call(fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return fn(*args, **kwargs)
