"""Runs a Ray cluster with one CPU per node. Unlike `ray start`, it binds only to loopback.

Each argument is a JSON object with one node's environment variables, and optionally its `options` for
`Cluster.add_node`. SIGUSR1 kills the last node.
"""

import json
import os
import signal
import sys

from ray.cluster_utils import Cluster


def main():
    cluster, nodes = Cluster(), []
    for variables in map(json.loads, sys.argv[1:]):
        options = {"include_dashboard": False} | variables.pop("options", {})
        os.environ.update(variables)
        nodes.append(cluster.add_node(num_cpus=1, **options))
    signal.signal(signal.SIGUSR1, lambda *_: nodes[-1].kill_all_processes(check_alive=False))
    print(f"address={cluster.address}", flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
