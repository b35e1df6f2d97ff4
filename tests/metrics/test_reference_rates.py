"""The limit of a rate, against simulated patients whose cases are correlated."""

import numpy as np
import pytest

from tumorboard.metrics.reference_rates import ReferenceRate

WINDOW_SIZE = 200


def simulate_flags(rng, patient_count, max_patient_size, rate):
    """Return flags and groups. Patients differ widely in their own rate, whose mean is `rate`."""
    groups = np.repeat(np.arange(patient_count), rng.integers(1, max_patient_size + 1, patient_count))
    patient_rates = rng.beta(rate, 1 - rate, patient_count)
    return rng.random(len(groups)) < patient_rates[groups], groups


def measure_alarm_rate(patient_count, max_patient_size, reference_rate, new_rate):
    """Return the fraction of simulated windows that exceed the limit, each with a reference of its own."""
    rng = np.random.default_rng(0)
    alarms = []
    for _ in range(200):
        reference = ReferenceRate.from_flags(
            *simulate_flags(rng, patient_count, max_patient_size, reference_rate)
        )
        flags, _ = simulate_flags(rng, WINDOW_SIZE, max_patient_size, new_rate)
        alarms.append(flags[:WINDOW_SIZE].mean() > reference.compute_limit(WINDOW_SIZE))
    return np.mean(alarms)


@pytest.mark.parametrize(("patient_count", "max_patient_size"), [(180, 25), (20, 25), (500, 1)])
@pytest.mark.parametrize("rate", [0.01, 0.15])
def test_unchanged_rate_rarely_exceeds_the_limit(patient_count, max_patient_size, rate):
    assert measure_alarm_rate(patient_count, max_patient_size, rate, rate) <= 0.05


def test_tripled_rate_usually_exceeds_the_limit():
    assert measure_alarm_rate(180, 25, 0.16, 0.52) >= 0.8


def test_design_effect_is_the_group_size_if_a_group_shares_its_flag():
    groups = np.repeat(np.arange(50), 4)
    assert ReferenceRate.from_flags(groups < 10, groups).design_effect == 4
    assert ReferenceRate.from_flags(np.arange(200) % 4 == 0, groups).design_effect == 1
