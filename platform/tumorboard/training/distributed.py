"""Helpers that behave the same with and without a `torch.distributed` process group."""

from torch import distributed


def get_rank() -> int:
    """Return this process's rank in its DDP group, or 0 without a group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes that train the model together."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def broadcast_from_rank_zero[T](value: T) -> T:
    """Return rank 0's `value`, so that all ranks take the same branch. Every rank must call it."""
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]
