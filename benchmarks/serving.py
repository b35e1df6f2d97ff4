"""Load-tests the server. The baseline is the same ensemble in a minimal float32 Ray Serve deployment.

    python benchmarks/serving.py speed MODEL IMAGE_DIRECTORY
    python benchmarks/serving.py soak MODEL IMAGE_DIRECTORY

MODEL is a run directory. The clients and the server share the machine's cores.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from process_monitor import TUMORBOARD_EXECUTABLE

import tumorboard
from tumorboard.data.sources.directories import find_scans

STARTUP_TIMEOUT_SECONDS = 180
IMAGE_COUNT = 320
CLIENT_COUNT = 16
SOAK_CLIENT_COUNT = 8
SOAK_REQUEST_COUNT = 5000
SOAK_ROUND_SIZE = 500  # requests between two memory measurements


def serve_baseline(model_name: str, port: int) -> None:
    """Run one replica that has all cores and handles requests sequentially."""
    os.environ["TUMORBOARD_RUNTIME"] = "float32"
    from ray import serve

    from tumorboard.cluster.embedded_ray import count_usable_cpus
    from tumorboard.cluster.session import open_ray_session

    @serve.deployment(
        ray_actor_options={"num_cpus": count_usable_cpus()}, logging_config={"enable_access_log": False}
    )
    class BaselineDeployment:
        def __init__(self) -> None:
            self._model = tumorboard.load(model_name)

        async def __call__(self, request: Any) -> Any:
            if request.method == "GET":
                return "ready"
            form = await request.form()
            return self._model.predict(await form["file"].read()).model_dump()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryFile("w") as log_file, suppress(KeyboardInterrupt), open_ray_session(log_file):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(BaselineDeployment.bind())  # type: ignore[attr-defined]
        threading.Event().wait()


@contextmanager
def start_server(*command: object) -> Iterator[tuple[httpx.Client, psutil.Popen]]:
    """Run `command` with a free `--port`, and yield a client and the process once `/ready` succeeds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)
    start_time = time.perf_counter()
    with psutil.Popen([*map(str, command), f"--port={port}"], stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(client):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, process.args)
                if time.perf_counter() - start_time > STARTUP_TIMEOUT_SECONDS:
                    raise TimeoutError(f"The server was not ready after {STARTUP_TIMEOUT_SECONDS} s.")
                time.sleep(0.2)
            print(f"ready after {time.perf_counter() - start_time:.0f} s")
            yield client, process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/ready").is_success
    except httpx.TransportError:
        return False


def run_load_test(client: httpx.Client, images: Sequence[bytes], client_count: int, label: str) -> None:
    def measure_latency(image: bytes) -> float:
        request_start_time = time.perf_counter()
        client.post("/predict", files={"file": image}).raise_for_status()
        return time.perf_counter() - request_start_time

    measure_latency(images[0])  # warm-up
    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        latencies = list(pool.map(measure_latency, images))
    throughput = len(images) / (time.perf_counter() - start_time)
    median_ms, p95_ms = 1000 * np.quantile(latencies, [0.5, 0.95])
    print(f"| {label} | {client_count} | {throughput:.1f} | {median_ms:.0f} | {p95_ms:.0f} |", flush=True)


def compare_speed(model_name: str, images: Sequence[bytes], storage: Path) -> None:
    print("| server | clients | requests per second | median ms | 95th percentile ms |")
    with start_server(sys.executable, __file__, "baseline", model_name) as (client, _):
        run_load_test(client, images[:40], 1, "plain float32")
        run_load_test(client, images[:80], CLIENT_COUNT, "plain float32")
    command, upload = [TUMORBOARD_EXECUTABLE, "serve", model_name, "--storage", storage], {"file": images[0]}
    with start_server(*command) as (client, _), ThreadPoolExecutor(1) as pool:
        run_load_test(client, images[:100], 1, "tumorboard")
        run_load_test(client, images[:IMAGE_COUNT], CLIENT_COUNT, "tumorboard")
        for route in ("/explain", "/report") * 2:
            response = client.post(route, files=upload).raise_for_status()
            print(f"{route}: {response.elapsed.total_seconds():.2f} s")
        client.post("/explain?method=lime&samples=16", files=upload).raise_for_status()  # warm-up
        lime_future = pool.submit(client.post, "/explain?method=lime&samples=320", files=upload)
        run_load_test(client, images[:100], 1, "tumorboard, during LIME")
        print(f"LIME outlasted the load test: {not lime_future.done()}")
        print(f"LIME status code: {lime_future.result().status_code}")


def run_soak_test(model_name: str, images: Sequence[bytes], storage: Path) -> None:
    """Of each 100 requests, 10 are malformed, 2 are explanations and 2 are batches. One replica is killed."""
    predictions = tumorboard.load(model_name).predict(images)
    expected_probabilities = np.array([[*prediction.probabilities.values()] for prediction in predictions])

    def send_request(request_index: int) -> str:
        image_index, is_malformed = request_index * 7 % len(images), request_index % 10 == 9
        route, upload = "/predict", [("file", images[image_index])]
        if is_malformed:
            upload = [build_malformed_field(images[image_index], request_index)]
        elif request_index % 100 in (0, 2):
            route = "/explain"
        elif request_index % 100 in (1, 3):
            route, upload = "/predict/batch", upload * 3
        response = client.post(route, files=upload)
        if not response.is_success:
            return f"{'malformed' if is_malformed else 'valid'}: {response.status_code}"
        results = response.json() if route == "/predict/batch" else [response.json()]
        probabilities = np.array([[*result["probabilities"].values()] for result in results])
        is_correct = np.abs(probabilities - expected_probabilities[image_index]).max() < 0.01
        is_logged = (storage / f"@served/log/{response.headers['X-Log-Id']}.jsonl").exists()
        return f"{'correct' if is_correct else 'INCORRECT'}, {'logged' if is_logged else 'NOT LOGGED'}"

    command, outcome_counts = (
        [TUMORBOARD_EXECUTABLE, "serve", model_name, "--storage", storage],
        Counter[str](),
    )
    with start_server(*command) as (client, process), ThreadPoolExecutor(SOAK_CLIENT_COUNT) as pool:
        for offset in range(0, SOAK_REQUEST_COUNT, SOAK_ROUND_SIZE):
            outcomes = pool.map(send_request, range(offset, offset + SOAK_ROUND_SIZE))
            if offset == SOAK_ROUND_SIZE:
                time.sleep(1)
                children = process.children(recursive=True)
                next(child for child in children if "Predictor" in " ".join(child.cmdline())).kill()
            outcome_counts.update(outcomes)
            memory_mb = sum(child.memory_info().rss for child in process.children(recursive=True)) / 1e6
            print(f"after {offset + SOAK_ROUND_SIZE} requests: {memory_mb:.0f} MB", flush=True)
    print(dict(outcome_counts))


def build_malformed_field(image: bytes, request_index: int) -> tuple[str, bytes]:
    """Return a multipart field with a truncated image, with random bytes, or with the wrong name."""
    fields = [("file", image[: request_index % 999]), ("file", os.urandom(999)), ("image", image)]
    return fields[request_index % len(fields)]


def main() -> None:
    benchmarks = {"speed": compare_speed, "soak": run_soak_test}
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in benchmarks:
        benchmark_parser = subparsers.add_parser(name)
        benchmark_parser.add_argument("model")
        benchmark_parser.add_argument("image_directory", type=Path)
    baseline_parser = subparsers.add_parser("baseline", help="the baseline server, which `speed` starts")
    baseline_parser.add_argument("model")
    baseline_parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    if arguments.command == "baseline":
        serve_baseline(arguments.model, arguments.port)
        return
    paths = find_scans(arguments.image_directory)
    images = [path.read_bytes() for path in paths[:: max(len(paths) // IMAGE_COUNT, 1)]]
    with tempfile.TemporaryDirectory() as storage:
        benchmarks[arguments.command](arguments.model, images, Path(storage))


if __name__ == "__main__":
    main()
