"""Prepares the process of a worker, whether the pool, Ray Train or Ray Tune has started it."""

import logging
import os
from functools import cache

from tumorboard.errors import TumorboardError
from tumorboard.planning.worker_spec import WorkerSpec

# By default glibc returns freed activations to the system. Faulting them in again costs 10% of training.
WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**26), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
LOGICAL_GPUS_VARIABLE = "TUMORBOARD_LOGICAL_GPUS"
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # NVIDIA's, by the major version of CUDA


def configure_worker_process(spec: WorkerSpec) -> None:
    """Limit torch to the CPUs and GPUs of `spec`, and reject a GPU that torch cannot use.

    Only tumorboard's log is shown, because a decoder's may quote patient data.
    """
    if not spec.gpus:  # Ray leaves all GPUs visible to a worker that asks for none
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif os.environ.get(LOGICAL_GPUS_VARIABLE) != "1":
        check_gpu()

    import torch

    torch.set_num_threads(spec.cpus)
    package_logger = logging.getLogger("tumorboard")
    if not package_logger.handlers:
        package_logger.addHandler(logging.StreamHandler())
        package_logger.setLevel(logging.INFO)


@cache
def check_gpu() -> None:
    """Run one CUDA kernel. If that fails, raise TumorboardError with what this build of torch needs."""
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the latter
        if "out of memory" in str(error):
            raise
        if cuda_version := torch.version.cuda:
            driver = MIN_DRIVER_VERSIONS.get(cuda_version.partition(".")[0], "for that version")
            remedy = f"It is built for CUDA {cuda_version}, which needs the NVIDIA driver {driver} or later. "
            remedy += "Update the driver, install a build of torch for this driver and GPU"
        else:
            remedy = "It is built without CUDA. Install a CUDA build of torch and the NVIDIA driver for it"
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise TumorboardError(
            f"Ray assigned a GPU that torch {torch.__version__} cannot use: {cause}. {remedy}, or train on "
            "the CPU with --set resources.gpus=false."
        ) from error
