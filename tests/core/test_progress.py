"""Progress reports and estimates of the remaining time."""

import threading
from types import SimpleNamespace

from widthwise.core import progress


def test_a_batch_job_logs_its_remaining_time(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with caplog.at_level("INFO", "widthwise"), progress.track_progress("Kernel") as report:
        for step in range(1, 1001):
            now[0] = 5 + 36 * step
            report(step / 1000)
    assert caplog.messages[0].startswith("Kernel: 0.2% done")
    assert caplog.messages[1] == "Kernel: 0.3% done, about 10 hours left"
    assert len(caplog.messages) < 100


def test_a_phase_logs_at_once_and_while_its_work_makes_no_reports(monkeypatch, caplog):
    now, has_logged = [0.0], threading.Event()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(progress, "_PHASE_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_PHASE_LOG_INTERVAL_FRACTION", 0)
    expected = "Fitting: 20 s so far (Kernel: 50% done, about 20 seconds left)"
    log = progress.logger.info

    def log_and_notify(message, *arguments):
        log(message, *arguments)
        if message % arguments == expected:
            has_logged.set()

    monkeypatch.setattr(progress.logger, "info", log_and_notify)
    thread_count = threading.active_count()
    with caplog.at_level("INFO", "widthwise"), progress.track_phase("Fitting"):
        assert caplog.messages[0] == "Fitting"
        with progress.track_progress("Kernel") as report:
            now[0] = 20
            report(0.5)
            assert has_logged.wait(timeout=60)
    assert threading.active_count() <= thread_count
