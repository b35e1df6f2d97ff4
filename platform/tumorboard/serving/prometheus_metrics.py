"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from tumorboard.inference.predictions import Prediction

LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class ServerMetrics:
    """The request latencies and prediction counts that `GET /metrics` exposes."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "tumorboard_request_seconds",
            "Latency",
            ["route", "status"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self._registry,
        )
        self._prediction_count = Counter(
            "tumorboard_predictions", "Cases, by class", ["model", "label"], registry=self._registry
        )
        self._review_count = Counter(
            "tumorboard_needs_review", "Cases that need review", ["model"], registry=self._registry
        )
        self._unfamiliar_count = Counter(
            "tumorboard_unfamiliar", "Cases unlike the training data", ["model"], registry=self._registry
        )

    def record_request(self, route: str, status_code: int, latency_seconds: float) -> None:
        """Add one request to the latency histogram."""
        self._latency.labels(route, status_code).observe(latency_seconds)

    def record_prediction(self, prediction: Prediction) -> None:
        """Count one classified case."""
        self._prediction_count.labels(prediction.model, prediction.label).inc()
        self._review_count.labels(prediction.model).inc(prediction.needs_review)
        self._unfamiliar_count.labels(prediction.model).inc("unfamiliar" in prediction.review_reasons)

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text exposition format."""
        return generate_latest(self._registry)
