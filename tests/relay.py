"""A TCP proxy for the test S3 server that counts GETs by path and range, and can simulate an outage."""

import re
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

BUFFER_SIZE = 2**20


class TcpRelay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.upstream_port = urlsplit(upstream_url).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.download_counts = Counter()
        self.is_disconnected = False  # while True, a connection is closed as soon as it carries data
        self.dropped_count = 0
        self.outage_pattern = None  # the first request that matches it sets `is_disconnected`


class _RelayHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            for connection in (upstream, self.request):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.forward_data, args=(upstream, self.request), daemon=True).start()
            self.forward_data(self.request, upstream)

    def forward_data(self, source, destination):
        with suppress(OSError):
            while chunk := source.recv(BUFFER_SIZE):
                if self.server.outage_pattern and re.match(self.server.outage_pattern, chunk):
                    self.server.is_disconnected = True
                if self.server.is_disconnected:
                    self.server.dropped_count += 1
                    break
                if match := re.match(rb"GET (/[^ ?]+) ", chunk):
                    byte_range = b"".join(re.findall(rb"(?i)\nRange:( \S+)", chunk))
                    self.server.download_counts[(match[1] + byte_range).decode()] += 1
                destination.sendall(chunk)
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_relay(upstream_url):
    with TcpRelay(upstream_url) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
