"""Helpers for the tests of Dask clusters."""

import http.client
import time


def get_http_statuses(port):
    """Return the set of statuses of Dask's usual pages on this loopback port."""
    statuses = set()
    for path in ("/", "/health", "/metrics", "/info/main/logs.html", "/json/identity.json"):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", path)
        statuses.add(connection.getresponse().status)
        connection.close()
    return statuses


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
