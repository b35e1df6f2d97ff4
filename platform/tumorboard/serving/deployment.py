"""The Ray Serve application: an ingress that holds no model, plus predictors and explainers.

The predictors and the explainers autoscale independently.
"""

import asyncio
import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tumorboard.cluster.embedded_ray import count_usable_cpus
from tumorboard.errors import TumorboardError
from tumorboard.reports.language_model import LanguageModelEndpoint
from tumorboard.runs.run import ModelLocation, locate_model
from tumorboard.serving.explainer import Explainer
from tumorboard.serving.messages import (
    CaseResult,
    ErrorResponse,
    ExplainedPrediction,
    ExplainedStudy,
    ExplainRequest,
    ExplainStudyRequest,
    ModelStatus,
    Overlay,
    ReportRequest,
    SliceReportRequest,
    SliceRequest,
    Upload,
)
from tumorboard.serving.model_replica import POLL_INTERVAL_SECONDS
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.predictor import MAX_BATCH_SIZE, Predictor
from tumorboard.serving.server_config import KeyHashes, ServerSettings
from tumorboard.serving.study_images import StudyImages
from tumorboard.storage.markers import check_marker, create_marker
from tumorboard.storage.path import StoragePath, open_storage

MAX_THREAD_COUNT = 4
# The explainer's part of the CPUs that Ray reserves for one predictor and one explainer. Either replica uses
# all of those CPUs while the other is idle.
EXPLAINER_CPU_FRACTION = 0.25
READINESS_TIMEOUT_SECONDS = 5  # The server is not ready once no predictor has responded for this long.
MAX_REQUEST_ATTEMPTS = 2  # A request may be what killed its replica, so it is retried only once.
COMMON_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 2,
}


class Ingress:
    """Hosts the HTTP routes, and implements their `InferenceBackend` by calling the replicas."""

    status: ModelStatus

    async def __init__(  # type: ignore[misc]
        self,
        predictor: DeploymentHandle,
        explainer: DeploymentHandle,
        storage: StoragePath,
        key_hashes: KeyHashes,
        settings: ServerSettings,
    ) -> None:
        if not key_hashes.api:
            # A config file or an earlier `serve.start` may have chosen the address, so ask Serve for it.
            key_hashes.check_host(await _fetch_http_host())
        if settings.log:
            check_marker(storage)
        self._predictor = predictor
        self._explainer = explainer
        # Serve pickles a deployment's arguments again after it starts, and a log in use holds locks.
        self._prediction_log = PredictionLog(storage) if settings.log else None
        self._key_hashes = key_hashes
        self._settings = settings
        self._last_response_time = 0.0
        while not self._last_response_time:
            await self._refresh_status()
        self._polling_task = asyncio.create_task(self._poll_status())

    def __serve_build_asgi_app__(self) -> Any:
        """Build the FastAPI app. Serve calls this hook after `__init__`."""
        from tumorboard.serving.routes import create_api

        return create_api(self, self._prediction_log, self._key_hashes, self._settings)

    @property
    def is_ready(self) -> bool:
        return time.time() - self._last_response_time < READINESS_TIMEOUT_SECONDS

    async def predict(self, uploads: list[Upload]) -> list[CaseResult] | ErrorResponse:
        return await self._call_predictor(self._predictor.predict, uploads)

    async def open_cases(self, uploads: list[Upload]) -> list[tuple[CaseResult, StudyImages]] | ErrorResponse:
        return await self._call_predictor(self._predictor.open_cases, uploads)

    async def explain(
        self, uploads: list[Upload], request: ExplainRequest
    ) -> tuple[CaseResult, ExplainedPrediction] | ErrorResponse:
        return await _call_replica(self._explainer.explain, uploads, request)

    async def explain_study(
        self, uploads: list[Upload], request: ExplainStudyRequest
    ) -> tuple[CaseResult, ExplainedStudy] | ErrorResponse:
        return await _call_replica(self._explainer.explain_study, uploads, request)

    async def create_report(
        self, uploads: list[Upload], request: ReportRequest
    ) -> tuple[CaseResult, bytes] | ErrorResponse:
        return await _call_replica(self._explainer.create_report, uploads, request)

    async def create_overlay(self, request: SliceRequest) -> Overlay | ErrorResponse:
        return await _call_replica(self._explainer.create_overlay, request)

    async def create_slice_report(self, request: SliceReportRequest) -> bytes | ErrorResponse:
        return await _call_replica(self._explainer.create_slice_report, request)

    async def _call_predictor(self, method: DeploymentHandle, uploads: list[Upload]) -> Any:
        response = await _call_replica(method, uploads)
        if not isinstance(response, ErrorResponse):
            self._last_response_time = time.time()
        return response

    async def _refresh_status(self) -> None:
        try:
            self.status = await self._predictor.get_status.remote()
            self._last_response_time = time.time()
        except RayError, RayServeException:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _poll_status(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await self._refresh_status()


@dataclass(frozen=True)
class ReplicaResources:
    """The resources that one predictor and one explainer share, and the number of such pairs that fit."""

    thread_count: int
    uses_gpu: bool
    max_pair_count: int


def plan_replica_resources(node_resources: list[dict[str, float]]) -> ReplicaResources:
    """Give each pair of replicas up to `MAX_THREAD_COUNT` CPUs, and one GPU if the cluster has any.

    `node_resources` has the Ray resources of each live node. If no node has a CPU, plan for this machine.
    """
    nodes = [node for node in node_resources if node.get("CPU")] or [{"CPU": count_usable_cpus()}]
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    nodes = gpu_nodes or nodes
    thread_count = min(int(max(node["CPU"] for node in nodes)), MAX_THREAD_COUNT)
    pair_count = sum(min(node["CPU"] // thread_count, node.get("GPU", math.inf)) for node in nodes)
    return ReplicaResources(thread_count, bool(gpu_nodes), int(pair_count))


def build_application(
    location: ModelLocation, storage: StoragePath, settings: ServerSettings
) -> serve.Application:
    """Bind the deployments that serve the model at `location` and log its predictions to `storage`.

    If `storage` has a marker, a replica that uses it starts only on a node that sees the marker.
    """
    if location.storage == storage:
        location = replace(location, storage=storage)
    key_hashes = KeyHashes.from_environment()
    endpoint = LanguageModelEndpoint.from_environment()
    nodes = ray.nodes() if ray.is_initialized() else []
    resources = plan_replica_resources([node["Resources"] for node in nodes if node["Alive"]])

    def define_deployment(
        replica_class: type, cpu_fraction: float, max_ongoing_requests: int, target_ongoing_requests: int
    ) -> Any:
        return serve.deployment(
            replica_class,
            ray_actor_options={
                "num_cpus": cpu_fraction * resources.thread_count,
                "num_gpus": 0.5 * resources.uses_gpu,
            },
            max_ongoing_requests=max_ongoing_requests,
            autoscaling_config={
                "min_replicas": 1,
                # Replicas beyond the cluster's capacity would stay pending, and could take the resources
                # that a dead replica of the other deployment needs to restart.
                "max_replicas": settings.max_replicas or resources.max_pair_count,
                "target_ongoing_requests": target_ongoing_requests,
            },
            **COMMON_DEPLOYMENT_OPTIONS,
        )

    predictor = define_deployment(
        Predictor,
        cpu_fraction=1 - EXPLAINER_CPU_FRACTION,
        max_ongoing_requests=2 * MAX_BATCH_SIZE,
        target_ongoing_requests=MAX_BATCH_SIZE // 2,
    )
    explainer = define_deployment(
        Explainer, cpu_fraction=EXPLAINER_CPU_FRACTION, max_ongoing_requests=2, target_ongoing_requests=1
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=10_000,  # `AuthMiddleware` enforces the concurrency limits.
        **COMMON_DEPLOYMENT_OPTIONS,
    )
    return ingress.bind(
        predictor.bind(location, settings, resources.thread_count),
        explainer.bind(location, settings, resources.thread_count, endpoint),
        storage,
        key_hashes,
        settings,
    )


def build_application_from_config(args: dict[str, Any]) -> serve.Application:
    """Build the application from a Serve config file's `args`: `model`, `storage` and `ServerSettings`."""
    model_name = args.get("model") or os.environ.get("TUMORBOARD_MODEL")
    if not model_name:
        raise TumorboardError(
            "Name the model to serve: set TUMORBOARD_MODEL, or args.model in the config file."
        )
    settings = ServerSettings.from_mapping(
        {key: value for key, value in args.items() if key not in ("model", "storage")}
    )
    storage = open_server_storage(args.get("storage"), settings)
    location = locate_model(storage, str(model_name))
    # The marker stays, because replicas start for as long as the application runs.
    return build_application(location, mark_server_storage(storage, location, settings), settings)


def mark_server_storage(
    storage: StoragePath, location: ModelLocation, settings: ServerSettings
) -> StoragePath:
    """Write a marker if replicas must share `storage`: the server logs to it, or follows an alias in it."""
    if settings.log or location.alias:
        with suppress(OSError):  # without the log, the storage may be read-only
            return create_marker(storage)
    return storage


def open_server_storage(storage_location: str | None, settings: ServerSettings) -> StoragePath:
    """Open the storage, and check that it is writable if `settings` enable the prediction log."""
    storage = open_storage(storage_location)
    if settings.log:
        try:
            storage.check_writable()
        except TumorboardError as error:
            raise TumorboardError(
                f"{error} The server logs its predictions there. Set log=false to disable the log."
            ) from None
    return storage


async def _call_replica(method: DeploymentHandle, *arguments: Any) -> Any:
    """Call `method` on a replica, and retry on the next one if that replica dies."""
    for _ in range(MAX_REQUEST_ATTEMPTS):
        with suppress(RayActorError, RayServeException):
            return await method.remote(*arguments)
    return ErrorResponse("No replica could process the request.", 503)


async def _fetch_http_host() -> str:
    """Return the address that Serve's HTTP proxy listens on.

    Serve has no public API that gives a replica this address, so this function asks Serve's controller actor.
    If a Ray release renames that actor or its method, a server without an API key fails to start.
    """
    controller = await asyncio.to_thread(ray.get_actor, "SERVE_CONTROLLER_ACTOR", namespace="serve")
    http_options = await controller.get_http_config.remote()
    return http_options.host or ""
