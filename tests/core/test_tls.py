"""The isolation of TLS connections from each other's failures."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import widthwise as ww


def connect_pair(security):
    """Return both ends of a new non-blocking TLS connection."""
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("client")["ssl_context"]
    server, client = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(server_context.wrap_socket, server, server_side=True)
        ends = client_context.wrap_socket(client), accepting.result()
    for end in ends:
        end.setblocking(False)
    return ends


@pytest.mark.parametrize("operation", [lambda end: end.recv(1), lambda end: end.send(b"x")])
def test_a_lost_tls_connection_does_not_break_another(operation):
    security = ww.create_credentials()
    (lost, peer), (healthy, healthy_peer) = connect_pair(security), connect_pair(security)
    with lost, healthy, healthy_peer:
        peer.close()
        with suppress(OSError):
            operation(lost)
        with pytest.raises(ssl.SSLWantReadError):
            healthy_peer.recv(1)
