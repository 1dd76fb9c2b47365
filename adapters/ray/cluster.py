"""The Ray cluster that this process is connected to, and where on it a host belongs."""

from typing import Any

from asyncpipe.engine.extras import need

_LOADERS_PER_RANK = 2  # One to train on, and one to validate on.


def running_ray(user: str) -> Any:
    ray = need("ray", user)
    if not ray.is_initialized():  # Or Ray would start a cluster of its own.
        raise ValueError(f"Call ray.init() before using a {user}, to say which cluster is meant.")
    return ray


def placement(ray: Any, num_cpus: int | None, ranks: int) -> tuple[int, dict[str, Any]]:
    """The cores that a host is to use, and the options for its actor.

    It keeps off the trainer's node and off nodes with GPUs, unless no other could hold it.
    """
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    own = ray.get_runtime_context().get_node_id()
    avoided = sorted(name for name, has in nodes.items() if name == own or has.get("GPU"))
    sizes = {name: int(has["CPU"]) for name, has in nodes.items() if has.get("CPU", 0) >= 1}
    pool = [size for name, size in sizes.items() if name not in avoided] or list(sizes.values())
    cores = num_cpus or max(1, min(max(pool, default=1), sum(pool) // (_LOADERS_PER_RANK * ranks)))
    # By default it shares busy cores. To wait for those of this job's other loaders would not end.
    is_full = num_cpus is None and bool(pool) and ray.available_resources().get("CPU", 0) < cores
    return cores, {
        "num_cpus": 0 if is_full else cores,
        "scheduling_strategy": "SPREAD",  # This also leaves the trainer's placement group alone.
        "label_selector": {"ray.io/node-id": f"!in({','.join(avoided)})"},
        "fallback_strategy": [{"label_selector": {}}],
    }
