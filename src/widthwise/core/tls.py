"""TLS for Dask, such that a lost connection does not break others. Importing this needs Dask.

OpenSSL keeps one error queue for each thread, and Python's ssl module can leave an entry there when
a peer disappears (https://github.com/python/cpython/issues/148594). The thread's next read, on any
connection, then fails with that error. Dask serves all of a process's connections from one thread,
so one lost worker could disconnect the client or other workers.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Security


def _wrap_with_error_cleanup(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return `operation`, followed by emptying the error queue if the connection is closed."""

    def call_isolated(*arguments: Any, **options: Any) -> Any:
        try:
            result = operation(*arguments, **options)
        except OSError as error:
            if not isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError):
                _clear_error_queue()
            raise
        if result in (0, b""):
            _clear_error_queue()
        return result

    return call_isolated


class _IsolatedSocket(ssl.SSLSocket):
    read = _wrap_with_error_cleanup(ssl.SSLSocket.read)
    send = _wrap_with_error_cleanup(ssl.SSLSocket.send)
    do_handshake = _wrap_with_error_cleanup(ssl.SSLSocket.do_handshake)


def _clear_error_queue() -> None:
    # The ssl module does not expose ERR_clear_error, but calls it when it rejects a cipher list.
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


class IsolatedSecurity(Security):
    """Credentials whose connections fail independently."""

    @classmethod
    def copy_from(cls, security: Security) -> "IsolatedSecurity":
        """Return an instance with the credentials and settings of `security`."""
        return cls(**{name: getattr(security, name) for name in Security.__slots__})

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _set_socket_class(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _set_socket_class(super().get_listen_args(role))


def _set_socket_class(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["ssl_context"] is not None:
        arguments["ssl_context"].sslsocket_class = _IsolatedSocket
    return arguments


def dask_setup(server: Any) -> None:
    """Isolate all TLS connections of a Dask process started with `--preload` of this module."""
    ssl.SSLContext.sslsocket_class = _IsolatedSocket
