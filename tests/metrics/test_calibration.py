import pytest

from tests.metrics.synthetic import generate_calibrated_sample
from tumorboard.metrics.calibration import apply_temperature, fit_conformal_thresholds, fit_temperature


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_fitted_temperature_inverts_an_applied_one(temperature):
    labels, probabilities = generate_calibrated_sample(0, 20_000, 3)
    miscalibrated = apply_temperature(probabilities, temperature)
    assert fit_temperature(labels, miscalibrated) == pytest.approx(1 / temperature, rel=0.05)


def test_conformal_thresholds_cover_each_class_on_new_cases():
    thresholds = fit_conformal_thresholds(*generate_calibrated_sample(0, 9000, 3))
    labels, probabilities = generate_calibrated_sample(1, 9000, 3)
    for label, threshold in enumerate(thresholds):
        coverage = (probabilities[labels == label, label] >= threshold).mean()
        assert coverage == pytest.approx(0.95, abs=0.015)
