"""Starts Ray workers as forks of a process that has already imported torch, which saves 5 s for each.

`fork_server.py serve SOCKET` is that process. `fork_server.py run SOCKET SCRIPT ARGUMENT...` is a runtime
environment's `py_executable`: it has a fork run SCRIPT with its own arguments, environment, working directory
and standard streams. Either of the two processes ends when the other does.
"""

import fcntl
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import socketserver
import sys
from pathlib import Path

# Ray and tumorboard are left to each worker, because their location and settings depend on its environment.
PRELOADED_MODULES = [
    *("cv2", "optuna", "pandas", "pyarrow.dataset", "pyarrow.parquet", "pydantic", "requests", "s3fs"),
    *("scipy.ndimage", "scipy.stats", "sklearn.linear_model", "timm", "torch._dynamo"),
]
STANDARD_STREAMS = [0, 1, 2]


class ScriptHandler(socketserver.BaseRequestHandler):
    def handle(self):
        _, descriptors, _, _ = socket.recv_fds(self.request, 1, len(STANDARD_STREAMS))
        for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        sys.argv, environment, working_directory, sys.path[:] = pickle.load(self.request.makefile("rb"))
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(working_directory)
        os.setsid()  # Ray signals a worker's whole process group
        # The client sends nothing more, so the only event on its socket is its end.
        fcntl.fcntl(self.request, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.request, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.request, fcntl.F_SETFL, os.O_ASYNC)
        # As in a new process, unseeded random numbers must differ between workers.
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].seed()
        runpy.run_path(sys.argv[0], run_name="__main__")


class ForkServer(socketserver.ForkingUnixStreamServer):
    max_children = request_queue_size = 1000


def serve_forks(socket_path):
    with ForkServer(socket_path, ScriptHandler) as server:  # clients queue during the imports
        gc.disable()
        for name in PRELOADED_MODULES:
            importlib.import_module(name)
        gc.freeze()  # a collection would copy the pages that the forks share
        gc.enable()
        server.serve_forever()


def run_in_fork(socket_path, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [b"\0"], STANDARD_STREAMS)
        connection.sendall(pickle.dumps((list(arguments), dict(os.environ), Path.cwd(), sys.path)))
        connection.recv(1)  # returns when the fork has ended


if __name__ == "__main__":
    {"serve": serve_forks, "run": run_in_fork}[sys.argv[1]](*sys.argv[2:])
