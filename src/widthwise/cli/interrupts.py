"""Ending a command with status 130 on Ctrl-C, wherever the signal arrives."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

INTERRUPTED_STATUS = 128 + signal.SIGINT
_RETRY_DELAY_SECONDS = 0.01


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit with `INTERRUPTED_STATUS` if SIGINT arrives inside the block, however the block ends.

    The KeyboardInterrupt may not reach here: an extension module that is being imported turns it
    into an ImportError, and Python discards one raised in a finaliser or in JAX's garbage
    collection callback. A discarded one is raised again.
    """
    interrupted, previous_hook = threading.Event(), sys.unraisablehook

    def handle_signal(*arguments: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            previous_hook(unraisable)
            return
        # An immediate signal would be raised in this hook, and discarded too.
        timer = threading.Timer(_RETRY_DELAY_SECONDS, _thread.interrupt_main)
        stack.callback(timer.cancel)
        timer.start()

    try:
        with ExitStack() as stack:
            # A background job ignores SIGINT, and a host program may have its own handler.
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
                stack.callback(setattr, sys, "unraisablehook", previous_hook)
                signal.signal(signal.SIGINT, handle_signal)
                sys.unraisablehook = handle_unraisable
            yield
    except KeyboardInterrupt:
        interrupted.set()
    finally:
        if interrupted.is_set():
            sys.exit(INTERRUPTED_STATUS)
