"""The planner's choices, on profiles whose costs can be worked out by hand."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tumorboard import TumorboardError
from tumorboard.config.members import AttentionConfig, FinetuneConfig, KnnConfig, LinearConfig
from tumorboard.planning.cost_model import scale_profile
from tumorboard.planning.fallbacks import apply_fallback_sizes, shrink_fine_tuned_member
from tumorboard.planning.fold_count import choose_fold_count
from tumorboard.planning.plan import check_minimum_budget
from tumorboard.planning.planner import Planner
from tumorboard.planning.throughput import Throughput
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.training.profiler import Profile

MEMBERS = {
    "cheap": LinearConfig(backbone="resnet18.a1_in1k", head="linear"),
    "strong": AttentionConfig(backbone="resnet50.a1_in1k", head="attention", sizes=[200, 100]),
    "extra": KnnConfig(backbone="resnet50.a1_in1k", head="knn", sizes=[200, 100]),
    "tuned": FinetuneConfig(backbone="resnet18.a1_in1k", head="finetune"),
}
PROFILES = {
    "cheap": Profile(0, 0.01, 0, 0, 0, 10**3, 10**6),
    "strong": Profile(0, 0.1, 0, 0.01, 0.01, 10**6, 10**6),
    "extra": Profile(0, 0.1, 0, 0, 0, 10**6, 10**6),
    "tuned": Profile(0, 0.01, 0, 0.05, 0.5, 0, 10**9),
}
PLANNER = Planner(MEMBERS, PROFILES, 1000, 100, 3, 10**10, 10**10)


def plan_sizes(planner, seconds):
    return {cost.member: cost.size for cost in planner.plan_members(seconds)}


def build_two_view_planner(sizes=(200, 100)):
    strong = MEMBERS["strong"].with_values({"views": 2, "sizes": sizes})
    return replace(PLANNER, members={"strong": strong, "extra": MEMBERS["extra"]})


def with_slowdown(planner, kind, slowdown):
    return replace(planner, throughput=Throughput().with_observation(kind, 1e9, slowdown * 1e9))


@given(st.floats(12, 2000), st.integers(3, 5), st.floats(0, 30), st.integers(1, 8), st.booleans())
def test_plan_never_exceeds_its_time(seconds, fold_count, train_start_seconds, gpu_count, has_even_pace):
    planner = replace(
        PLANNER,
        fold_count=fold_count,
        train_start_seconds=train_start_seconds,
        workers=WorkerSpec(gpu_count, 8, 1, 0),
        has_even_pace=has_even_pace,
    )
    assert planner.estimate_seconds(planner.plan_members(seconds)) <= seconds


def test_members_shrink_before_one_is_left_out():
    # cheap takes 11 s; strong 130 s, or a quarter of that at half the size; extra is free; tuned 113 s.
    assert plan_sizes(PLANNER, 1200) == {"cheap": 224, "strong": 200, "extra": 200, "tuned": 224}
    assert plan_sizes(replace(PLANNER, has_even_pace=True), 160) == {
        "cheap": 224,
        "strong": 100,
        "extra": 100,
        "tuned": 224,
    }
    assert plan_sizes(PLANNER, 140) == {"cheap": 224, "strong": 100, "extra": 100}
    assert plan_sizes(PLANNER, 12) == {"cheap": 224}


def test_expensive_member_does_not_reduce_an_earlier_one_to_a_small_fraction_of_its_time():
    # At 100 px, strong would keep 30 s beside the 110 s of tuned.
    assert plan_sizes(PLANNER, 250) == {"cheap": 224, "strong": 200, "extra": 200}


def test_profile_from_the_smallest_size_predicts_that_size_unchanged():
    measured = PROFILES["strong"]
    small = replace(PLANNER, members={"strong": MEMBERS["strong"].with_values({"sizes": 100})})
    scaled = replace(PLANNER, profiles={"strong": scale_profile(measured, 4)})
    assert scaled.estimate_cost("strong", 100) == small.estimate_cost("strong", 100)


def test_first_member_is_planned_even_without_time():
    assert plan_sizes(build_two_view_planner(), 0) == {"strong": 100}


def test_observed_throughput_changes_the_size_in_both_directions():
    planner = PLANNER.without_members(["cheap", "tuned"])
    assert plan_sizes(planner, 100)["strong"] == 100
    assert plan_sizes(with_slowdown(planner, "embedding", 0.5), 100)["strong"] == 200
    assert plan_sizes(planner, 140)["strong"] == 200
    assert plan_sizes(with_slowdown(planner, "embedding", 2), 140)["strong"] == 100


def test_slow_embedding_predicts_slow_fine_tuning_only_on_a_cpu():
    slow = with_slowdown(PLANNER, "embedding", 2)
    assert slow.get_slowdown("fine_tuning") == pytest.approx(2)
    assert replace(slow, workers=WorkerSpec(1, 8, 1, 0)).get_slowdown("fine_tuning") == 1


def test_only_fine_tuned_members_pay_for_starting_ray_train():
    planner = replace(PLANNER, train_start_seconds=20, pool_start_seconds=5)
    planner = replace(
        planner,
        members={**MEMBERS, "again": MEMBERS["tuned"]},
        profiles=PROFILES | {"again": PROFILES["tuned"]},
    )
    assert plan_sizes(planner, 278) == {"cheap": 224, "strong": 200, "extra": 200}
    assert list(plan_sizes(planner, 280))[3:] == ["tuned"]
    assert list(plan_sizes(planner, 393))[3:] == ["tuned", "again"]  # they share one start


def test_less_memory_means_lower_resolution_and_no_fine_tuning():
    planner = replace(PLANNER, free_memory=10**9, free_device_memory=10**9)
    assert plan_sizes(planner, 9999) == {"cheap": 224, "strong": 100, "extra": 100}


def test_latency_limit_lowers_the_size():
    profiles = PROFILES | {"strong": replace(PROFILES["strong"], latency=0.2)}
    assert plan_sizes(replace(PLANNER, profiles=profiles, max_latency_seconds=0.06), 9999)["strong"] == 100


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"free_device_memory": 10**8}, "more memory"),
        ({"max_latency_seconds": -1}, "limits.latency_ms"),
    ],
)
def test_exclusion_names_its_cause(changes, cause):
    assert cause in replace(PLANNER, **changes).explain_exclusion("tuned")
    assert PLANNER.explain_exclusion("tuned") is None


def test_folds_are_dropped_before_members_and_epochs():
    fold_counts = [choose_fold_count(PLANNER, [5, 4, 3], seconds).fold_count for seconds in (260, 900, 1200)]
    assert fold_counts == [3, 4, 5]


def test_hold_out_is_chosen_only_to_give_a_fine_tuned_member_enough_epochs():
    budgets = [60, 200, 260, 700]  # it fits in: nothing, a hold-out, 3 folds of 1 epoch, 3 longer folds
    assert [choose_fold_count(PLANNER, [3, 1], seconds).fold_count for seconds in budgets] == [3, 1, 1, 3]


@pytest.mark.parametrize(("case_count", "fold_count"), [(80, 3), (800, 1)])
def test_hold_out_of_few_cases_is_not_chosen_for_more_epochs(case_count, fold_count):
    assert choose_fold_count(PLANNER, [3, 1], 260, case_count=case_count).fold_count == fold_count


def test_more_folds_are_not_chosen_for_the_epochs_that_leaving_out_a_member_frees():
    profiles = {"a": replace(PROFILES["tuned"], training=0.005, most_training=0.1), "b": PROFILES["tuned"]}
    planner = replace(PLANNER, members=dict.fromkeys("ab", MEMBERS["tuned"]), profiles=profiles)
    (alone,) = replace(planner, fold_count=5).plan_members(185)
    first, _ = planner.plan_members(185)
    assert alone.epoch_fraction > first.epoch_fraction
    assert choose_fold_count(planner, [5, 3], 185).fold_count == 3


def test_embedding_scales_with_workers_and_training_only_up_to_the_fold_count():
    planners = [PLANNER.with_worker_count(count) for count in (1, 2, 10)]
    seconds = [
        planner.estimate_frozen_seconds([planner.estimate_cost("strong", 200)]) for planner in planners
    ]
    assert seconds == pytest.approx([100 + 20, 50 + 40 / 3, 10 + 20 / 3])


def test_started_member_keeps_its_size_and_costs_only_its_missing_folds():
    cached_fractions = {("resnet50.a1_in1k", 100): 1}
    planner = replace(PLANNER, started={"strong": (100, (2,))}, cached_fractions=cached_fractions)
    cost = next(cost for cost in planner.plan_members(9999) if cost.member == "strong")
    assert (cost.size, cost.work_seconds) == (100, pytest.approx(20 / 3 / 4))


def test_cached_features_and_finished_members_cost_no_training_time():
    cached = replace(PLANNER, cached_fractions={("resnet50.a1_in1k", 200): 1})
    assert plan_sizes(cached, 42)["strong"] == 200
    finished = replace(cached, finished_sizes={"strong": 200})
    assert plan_sizes(finished, 22) == {"cheap": 224, "extra": 200}


def test_members_get_the_same_time_or_at_an_even_pace_the_same_fraction_of_their_epochs():
    slow = replace(PROFILES["tuned"], training=0.15, most_training=1.5)
    planner = replace(
        PLANNER, members=dict.fromkeys("ab", MEMBERS["tuned"]), profiles={"a": PROFILES["tuned"], "b": slow}
    )
    first, second = planner.plan_members(1400)
    assert first.work_seconds == pytest.approx(second.work_seconds, rel=0.2)
    first, second = replace(planner, has_even_pace=True).plan_members(2300)
    assert (first.epoch_fraction, second.epoch_fraction) == pytest.approx((0.5, 0.5), abs=0.07)


@pytest.mark.parametrize(("seconds", "view_count", "size"), [(58, 2, 100), (57, 1, 100), (29, 1, 50)])
def test_fallback_drops_views_before_resolution(seconds, view_count, size):
    # At 100 px a view takes 25 s, the folds 5 s (half that in the fallback) and the test images 2.5 s.
    planner = apply_fallback_sizes(build_two_view_planner(), [50, 400], seconds)
    assert (planner.members["strong"].views, planner.uses_fallback) == (view_count, view_count == 1)
    assert plan_sizes(planner, seconds) == {"strong": size, "extra": size}


@pytest.mark.parametrize(
    ("seconds", "fallback_sizes", "view_count", "is_planned"),
    [(75, [50], 2, True), (50, [50], 1, True), (50, [], 2, False), (30, [50], 2, False)],
)
def test_later_member_drops_its_views_before_it_is_left_out(seconds, fallback_sizes, view_count, is_planned):
    # cheap takes 11 s. At 100 px, strong takes 25 s for each view, and 7.5 s for its folds and test images.
    members = {"cheap": MEMBERS["cheap"], "strong": build_two_view_planner().members["strong"]}
    planner = choose_fold_count(replace(PLANNER, members=members), [3], seconds, fallback_sizes)
    assert planner.members["strong"].views == view_count
    assert ("strong" in plan_sizes(planner, seconds)) == is_planned


def test_fallback_halves_the_minimum_epochs_and_a_tiny_size_trains_no_faster():
    planner = apply_fallback_sizes(build_two_view_planner(), [50], 0)
    assert planner.members["strong"].min_epochs == MEMBERS["strong"].min_epochs / 2
    tiny, small = (planner.estimate_cost("strong", size) for size in (50, 100))
    assert tiny.min_fold_seconds == small.min_fold_seconds == pytest.approx(small.max_fold_seconds / 2)


def test_fallback_needs_fallback_sizes_and_an_untrained_member_with_several_sizes():
    assert not apply_fallback_sizes(build_two_view_planner(), [], 0).uses_fallback
    assert not apply_fallback_sizes(build_two_view_planner(200), [50], 0).uses_fallback
    finished = replace(build_two_view_planner(), finished_sizes={"strong": 200})
    assert not apply_fallback_sizes(finished, [50], 0).uses_fallback


@pytest.mark.parametrize(("seconds", "expected_size"), [(65, 200), (45, 150), (25, 100), (10, None)])
def test_time_that_no_member_can_use_goes_to_a_cheaper_fine_tuned_member(seconds, expected_size):
    # At 200 px, tuned needs 100 s for its minimum epochs and 13 s for its predictions.
    members = {"cheap": MEMBERS["cheap"], "tuned": MEMBERS["tuned"].with_values({"sizes": [224, 200]})}
    profiles = {**PROFILES, "tuned": scale_profile(PROFILES["tuned"], (224 / 200) ** 2)}
    planner = replace(PLANNER, members=members, profiles=profiles, tested=frozenset(["cheap"]))
    planner = replace(planner, finished_sizes={"cheap": 224})
    assert not plan_sizes(planner, seconds)
    assert shrink_fine_tuned_member(planner, [], seconds) is None

    shrunk = shrink_fine_tuned_member(planner, [50, 100, 150], seconds)
    assert (shrunk and plan_sizes(shrunk, seconds)["tuned"]) == expected_size


@pytest.mark.parametrize(
    ("max_latency", "expected"),
    [(1, {"strong": 200}), (0.03, {"strong": 100}), (0.02, {"tuned": 224}), (0, {"tuned": 224})],
)
def test_student_is_the_first_member_within_the_latency_or_else_the_last(max_latency, expected):
    profiles = {name: replace(profile, latency=profile.backbone) for name, profile in PROFILES.items()}
    planner = replace(
        PLANNER, members={name: MEMBERS[name] for name in ("strong", "tuned")}, profiles=profiles
    )
    assert plan_sizes(planner.with_single_student(max_latency, 1e6), 1e6) == expected


def test_budget_is_rejected_only_if_the_first_member_would_exceed_it_by_more_than_a_tenth():
    # The large elapsed time makes the machine's overheads negligible.
    check_minimum_budget(SimpleNamespace(total_seconds=10_000, elapsed_seconds=10_500), PLANNER)
    with pytest.raises(TumorboardError, match="too small"):
        check_minimum_budget(SimpleNamespace(total_seconds=10_000, elapsed_seconds=11_000), PLANNER)


def test_budget_that_a_rejection_quotes_is_accepted():
    with pytest.raises(TumorboardError, match="too small") as raised:
        check_minimum_budget(SimpleNamespace(total_seconds=35, elapsed_seconds=30), PLANNER)
    quoted_seconds = int(re.search(r"at least (\d+) s", str(raised.value))[1])
    assert quoted_seconds > 30 + 11
    check_minimum_budget(SimpleNamespace(total_seconds=quoted_seconds, elapsed_seconds=30), PLANNER)
