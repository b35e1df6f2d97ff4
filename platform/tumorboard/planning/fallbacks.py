"""Makes a member cheaper than its search space defines it, if it would not fit the time otherwise."""

from collections.abc import Sequence
from dataclasses import replace

from tumorboard.config.training import TrainingConfig
from tumorboard.planning.planner import Planner


def apply_fallback_sizes(planner: Planner, fallback_sizes: Sequence[int], seconds: float) -> Planner:
    """Make the first member cheaper if it does not fit in `seconds` and no member is finished.

    It and the members that share its backbone may then take the `fallback_sizes`. It also drops its
    augmented views, which double the embedding time for little gain at such sizes, and halves its
    `min_epochs`. A member that lists only one size is never changed.
    """
    if planner.finished_sizes or not planner.members:
        return planner
    first_name, first = next(iter(planner.members.items()))
    smaller_sizes = [size for size in fallback_sizes if size < min(first.sizes)]
    may_change = bool(smaller_sizes) and len(first.sizes) > 1 and first_name not in planner.started
    if not may_change or planner.estimate_seconds([planner.find_cheapest_cost(first_name)]) <= seconds:
        return planner
    changed = {
        name: config.model_copy(update={"sizes": (*config.sizes, *smaller_sizes)})
        for name, config in planner.members.items()
        if planner.get_backbone_id(name) == planner.get_backbone_id(first_name)
        and min(config.sizes) == min(first.sizes)
    }
    planner = replace(planner, members={**planner.members, **changed}, uses_fallback=True)
    if first.is_fine_tuned:
        return planner
    planner = _replace_settings(planner, first_name, views=1)
    return _halve_min_epochs(planner, first_name) if isinstance(first, TrainingConfig) else planner


def shrink_fine_tuned_member(
    planner: Planner, fallback_sizes: Sequence[int], seconds: float
) -> Planner | None:
    """Fit the first pending fine-tuned member into `seconds` that no member can use otherwise.

    It halves its `min_epochs`. If that is not enough, it takes the largest of `fallback_sizes` that fits,
    down to half its smallest size. Return None if it still does not fit, if it lists only one size, or
    without `fallback_sizes`.
    """
    name = next((name for name in planner.pending_members if planner.members[name].is_fine_tuned), None)
    if name is None or not fallback_sizes or len(planner.members[name].sizes) == 1 or name in planner.started:
        return None
    config, halved = planner.members[name], _halve_min_epochs(planner, name)
    min_size = min(config.sizes)
    smaller_sizes = sorted((size for size in fallback_sizes if 0.5 <= size / min_size < 1), reverse=True)
    for sizes in (config.sizes, *((*config.sizes, size) for size in smaller_sizes)):
        shrunk = _replace_settings(halved, name, sizes=sizes)
        if name in shrunk.admit_members(seconds):
            return shrunk
    return None


def drop_unaffordable_views(planner: Planner, seconds: float) -> Planner:
    """Drop the augmented views of each member with several sizes that fits only without them."""
    for name in planner.pending_members:
        config = planner.members[name]
        may_change = len(config.list_view_keys()) > 1 and len(config.sizes) > 1
        if may_change and name not in planner.started and name not in planner.admit_members(seconds):
            cheaper = _replace_settings(planner, name, views=1)
            if name in cheaper.admit_members(seconds):
                planner = cheaper
    return planner


def _replace_settings(planner: Planner, member: str, **settings: object) -> Planner:
    """Replace `settings` in the config of `member`, without validating them."""
    config = planner.members[member].model_copy(update=settings)
    return replace(planner, members={**planner.members, member: config})


def _halve_min_epochs(planner: Planner, member: str) -> Planner:
    """Halve the `min_epochs` of `member`, and the training time that its profile states for them."""
    config, profile = planner.members[member], planner.profiles[member]
    assert isinstance(config, TrainingConfig)
    halved = _replace_settings(planner, member, min_epochs=config.get_epoch_range()[0] / 2)
    profiles = {**planner.profiles, member: replace(profile, training=profile.training / 2)}
    return replace(halved, profiles=profiles)
