"""Finds the workers that a cluster has or can start: one for each GPU or, without GPUs, for each node."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import ray
import yaml

from tumorboard.cluster.session import has_cluster_address
from tumorboard.config.search_space import SearchSpace
from tumorboard.errors import TumorboardError, format_count
from tumorboard.planning.worker_spec import WorkerSpec

MIN_IMAGES_PER_NEW_NODE = 500  # with fewer, starting a node takes longer than it saves

Resources = Mapping[str, float]


def list_live_nodes() -> list[Resources]:
    """Return the total resources of each node that is up."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_worker_slots(resources: Resources) -> int:
    """Count the workers with `resources` that fit on the nodes that are up."""
    return sum(
        int(min(node.get(name, 0) // amount for name, amount in resources.items()))
        for node in list_live_nodes()
    )


def list_placement_groups() -> dict[str, str]:
    """Return the state of each placement group that holds or awaits resources, by its ID."""
    groups = ray.util.placement_group_table()
    return {group_id: group["state"] for group_id, group in groups.items() if group["state"] != "REMOVED"}


def discover_workers(
    space: SearchSpace,
    image_count: int,
    wait_for_resources: Callable[[Resources], None],
) -> WorkerSpec:
    """Choose the search's workers, and reject `space.resources` that the cluster can never provide.

    While other jobs use the whole cluster, this calls `wait_for_resources` repeatedly.
    """
    requested, launchable_nodes = space.resources, _list_launchable_nodes()
    has_gpus = _build_worker_spec([*list_live_nodes(), *launchable_nodes], use_gpus=True) is not None
    use_gpus = has_gpus if requested.gpus == "auto" else requested.gpus

    if workers := _build_worker_spec(launchable_nodes, use_gpus):
        min_count = _check_world_sizes(space, workers)
        count = requested.workers or max(math.ceil(image_count / MIN_IMAGES_PER_NEW_NODE), min_count)
        return replace(workers, count=min(workers.count, count), autoscales=True)

    workers = _build_worker_spec(list_live_nodes(), use_gpus) or _request_node(use_gpus, requested.wait)
    min_count = _check_world_sizes(space, workers)
    while (free_workers := _subtract_used_resources(workers)).max_count < min_count or not free_workers.cpus:
        wait_for_resources(replace(workers, cpus=1).resources)
    return replace(free_workers, count=min(free_workers.count, requested.workers or free_workers.count))


def find_free_workers() -> WorkerSpec | None:
    """Return workers for the unused GPUs or, without GPUs, the unused CPUs of the nodes that are up."""
    nodes = list_live_nodes()
    workers = _build_worker_spec(nodes, use_gpus=True) or _build_worker_spec(nodes, use_gpus=False)
    free_workers = workers and _subtract_used_resources(workers)
    return free_workers if free_workers and free_workers.count and free_workers.cpus else None


def _build_worker_spec(nodes: Sequence[Resources], use_gpus: bool) -> WorkerSpec | None:
    """Size the workers to fit the smallest of `nodes`. Return None if no node can hold one."""
    counts = [int(min(node.get("GPU", 0) if use_gpus else 1, node.get("CPU", 0))) for node in nodes]
    usable = [(node, count) for node, count in zip(nodes, counts, strict=True) if count]
    if not usable:
        return None
    return WorkerSpec(
        count=sum(counts),
        cpus=min(int(node["CPU"] // count) for node, count in usable),
        gpus=int(use_gpus),
        memory=min(int(node.get("memory", 0) // count) for node, count in usable),
    )


def _subtract_used_resources(workers: WorkerSpec) -> WorkerSpec:
    """Shrink `workers` to what other jobs leave.

    Ray publishes only the cluster's totals. Some node is at most as busy as the average, so a worker that is
    smaller by the average use fits there. The other workers start when their resources become free.
    """
    total, free = ray.cluster_resources(), ray.available_resources()
    used_cpus = total.get("CPU", 0) - free.get("CPU", 0)
    cpus = max(workers.cpus - math.ceil(used_cpus / workers.count), min(int(free.get("CPU", 0)), 1))
    count = min(workers.count, int(free.get("GPU", 0))) if workers.gpus else workers.count
    return replace(workers, count=count, cpus=cpus)


def list_world_sizes(space: SearchSpace) -> dict[str, int]:
    """Return the number of workers that each DDP setting of `space` needs at once, by its key."""
    world_sizes = {
        f"members.{name}.search.workers": config.search.workers
        for name, config in space.members.items()
        if config.search
    }
    return world_sizes | {"resources.ddp": space.resources.ddp or 1}


def _check_world_sizes(space: SearchSpace, workers: WorkerSpec) -> int:
    """Reject DDP settings that need more than `workers`, and return the largest world size."""
    world_sizes = list_world_sizes(space)
    capacity = replace(workers, count=min(workers.count, space.resources.workers or workers.count)).max_count
    for key, world_size in world_sizes.items():
        if world_size > capacity:
            raise TumorboardError(
                f"{key} is {world_size}, but the cluster can run only {format_count(capacity, 'worker')}."
            )
    return max(world_sizes.values())


def _request_node(use_gpus: bool, timeout: float) -> WorkerSpec:
    """Ask KubeRay, which does not publish what it can start, for a node. Elsewhere, reject the search."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        request = ray.util.placement_group([{"CPU": 1} | ({"GPU": 1} if use_gpus else {})])
        try:
            if request.wait(timeout) and (workers := _build_worker_spec(list_live_nodes(), use_gpus)):
                return workers
        finally:
            ray.util.remove_placement_group(request)
    device, advice = ("GPU", ", or leave out resources.gpus") if use_gpus else ("CPU", "")
    raise TumorboardError(f"The cluster has no {device} to work on, and can't start one. Add a node{advice}.")


def _list_launchable_nodes() -> list[Resources]:
    """Return every worker node that Ray's cluster launcher may start, from its config on the head node."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    if not has_cluster_address() or not path.exists():
        return []
    config = yaml.safe_load(path.read_bytes()) or {}
    max_workers = config.get("max_workers", 2)
    nodes = [
        node_type.get("resources", {})
        for name, node_type in config.get("available_node_types", {}).items()
        if name != config["head_node_type"]
        for _ in range(node_type.get("max_workers", max_workers))
    ]
    return sorted(nodes, key=lambda node: -node.get("GPU", 0))[:max_workers]
