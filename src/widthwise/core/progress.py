"""Progress and remaining time: a bar on a terminal or in a notebook, and log lines elsewhere."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import accumulate, pairwise

#: Takes the completed fraction of a task.
ProgressCallback = Callable[[float], None]
# Takes the completed fraction, and the remaining time as text.
_Display = Callable[[float, str], None]

SECONDS_PER_HOUR = 3600
_DISPLAY_DELAY_SECONDS, _MIN_LOG_INTERVAL_SECONDS = 1.0, 30.0
_parent_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)
# The intervals between a phase's log lines: the first, and the limit as a fraction of its age.
_PHASE_LOG_INTERVAL_SECONDS, _PHASE_LOG_INTERVAL_FRACTION = 10.0, 0.1
# Takes the text that describes the current task of the enclosing `track_phase`.
_phase_display: ContextVar[Callable[[str], None] | None] = ContextVar("phase", default=None)
logger = logging.getLogger("widthwise")


@contextmanager
def track_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a callback that displays progress, or that of the enclosing `track_subtask`."""
    if (parent := _parent_callback.get()) is not None:
        yield parent
        return
    start = time.monotonic()
    display: _Display | None = None
    # The rate is measured from the first report, since compilation precedes it.
    first: tuple[float, float] | None = None
    with ExitStack() as stack:

        def report(fraction: float) -> None:
            nonlocal display, first
            seconds, fraction = time.monotonic() - start, min(fraction, 1.0)
            first = first or (seconds, fraction)
            if seconds > _DISPLAY_DELAY_SECONDS and fraction > 0:
                # Workers finish their first tasks together, which would overestimate the rate.
                origin = first if fraction > first[1] and seconds > 2 * first[0] else (0, 0)
                remaining = (1 - fraction) * (seconds - origin[0]) / (fraction - origin[1])
                display = display or _open_display(description, stack)
                display(fraction, f"{format_duration(remaining)} left")

        yield report


@contextmanager
def track_phase(description: str) -> Iterator[None]:
    """Announce one phase of a long job at once, and show that it is running until it ends.

    Unlike `track_progress` it needs no reports, so it also covers compilation and single LAPACK
    calls. The progress of the tasks inside the block is shown after `description`.
    """
    from rich.console import Console

    console, start, task_text = Console(stderr=True), time.monotonic(), ""
    is_interactive, finished = console.is_terminal or console.is_jupyter, threading.Event()
    status = console.status(description)

    def show_task(text: str) -> None:
        nonlocal task_text
        task_text = text and f" ({text})"
        status.update(description + task_text)

    def log_periodically() -> None:
        interval = _PHASE_LOG_INTERVAL_SECONDS
        while not finished.wait(interval):
            seconds = time.monotonic() - start
            logger.info("%s: %.0f s so far%s", description, seconds, task_text)
            interval = max(interval, _PHASE_LOG_INTERVAL_FRACTION * seconds)

    with ExitStack() as stack:
        stack.callback(_phase_display.reset, _phase_display.set(show_task))
        if is_interactive:
            stack.enter_context(status)
        else:
            logger.info("%s", description)
            thread = threading.Thread(target=log_periodically, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(finished.set)
        yield


@contextmanager
def track_subtask(report: ProgressCallback, start: float, stop: float) -> Iterator[None]:
    """Map the progress of work inside the block to the interval [`start`, `stop`] of `report`."""
    token = _parent_callback.set(lambda fraction: report(start + fraction * (stop - start)))
    try:
        yield
    finally:
        _parent_callback.reset(token)
    report(stop)


def split_progress(costs: Iterable[float]) -> list[tuple[float, float]]:
    """Return the `start` and `stop` of consecutive subtasks, in proportion to their `costs`."""
    ends = list(accumulate(costs, initial=0.0))
    return list(pairwise(end / ends[-1] for end in ends))


def format_duration(seconds: float) -> str:
    """Return text such as "about 3 hours"."""
    units = (("days", 24 * SECONDS_PER_HOUR), ("hours", SECONDS_PER_HOUR), ("minutes", 60))
    unit, length = next((entry for entry in units if seconds >= 2 * entry[1]), ("seconds", 1))
    return f"about {seconds / length:,.0f} {unit}"


def _open_display(description: str, stack: ExitStack) -> _Display:
    """Return the enclosing phase's display, or else a bar or a log. It closes with `stack`."""
    if (show_task := _phase_display.get()) is None:
        return _open_bar(description, stack) or _open_log(description)
    stack.callback(show_task, "")
    return lambda fraction, eta: show_task(f"{description}: {fraction:.0%} done, {eta}")


def _open_bar(description: str, stack: ExitStack) -> _Display | None:
    """Return a progress bar that closes with `stack`, or None if stderr is not interactive."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return None
    columns: list = [*Progress.get_default_columns()[:-1], "{task.fields[eta]}"]
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = stack.enter_context(bar).add_task(description, total=1.0, eta="")
    return lambda fraction, eta: bar.update(task, completed=fraction, eta=eta)


def _open_log(description: str) -> _Display:
    """Return a display that logs at growing intervals: about 100 lines in a job of weeks."""
    start, next_log_seconds = time.monotonic(), _MIN_LOG_INTERVAL_SECONDS

    def log_progress(fraction: float, eta: str) -> None:
        nonlocal next_log_seconds
        if (seconds := time.monotonic() - start) >= next_log_seconds:
            next_log_seconds = 1.1 * seconds + _MIN_LOG_INTERVAL_SECONDS
            logger.info("%s: %.1f%% done, %s", description, 100 * fraction, eta)

    return log_progress
