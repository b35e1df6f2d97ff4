"""Decides which errors fail only one member or trial, and which stop the search."""

from botocore.exceptions import BotoCoreError, ClientError

from tumorboard.errors import TumorboardError, format_count

MAX_WORKER_RETRIES = 3  # after that many, the work itself is assumed to kill its workers
STORAGE_ERRORS = (OSError, BotoCoreError, ClientError)
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory")  # from torch's CUDA and CPU allocators


class WorkerLostError(TumorboardError):
    """Raised when workers keep dying on the same work. The argument is the number of deaths."""

    def __str__(self) -> str:
        return (
            f"The worker died {format_count(self.args[0], 'time')}, perhaps for lack of memory; see ray.log"
        )


class WorkerError(Exception):
    """Carries an exception that tumorboard's own code raised on a worker to the driver.

    The type separates it from Ray's errors about dead workers. The traceback travels as text.
    """

    def __init__(self, original: BaseException, traceback_text: str) -> None:
        super().__init__(original, traceback_text)
        self.original, self.traceback_text = original, traceback_text

    def __str__(self) -> str:
        return self.traceback_text


def get_root_cause(error: BaseException) -> BaseException:
    """Unwrap the exception that was raised on a worker from Ray's and tumorboard's wrappers."""
    for attribute in ("cause", "controller_failure", "original"):
        if isinstance(inner := getattr(error, attribute, None), BaseException):
            return get_root_cause(inner)
    return error


def is_member_failure(error: BaseException) -> bool:
    """Return whether `error` means running out of memory, divergence or the loss of workers.

    A search goes on without the member or trial after those. Any other error stops it.
    """
    return is_out_of_memory(error) or isinstance(get_root_cause(error), FloatingPointError | WorkerLostError)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means that an allocation failed, on the CPU or on a GPU."""
    cause = get_root_cause(error)
    if isinstance(cause, RuntimeError | TumorboardError):  # the profiler quotes torch's message
        return any(message in str(cause) for message in OUT_OF_MEMORY_MESSAGES)
    return isinstance(cause, MemoryError)


def summarize_error(error: BaseException) -> str:
    """Return the first line of the root cause's message, or its type if it has no message."""
    cause = get_root_cause(error)
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
