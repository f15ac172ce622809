"""The Neural ODE GP on all of MNIST. It needs --mnist, about 18 GB, and 20 minutes on two cores."""

from harness import create_limit_row
from suites.commands import measure_prediction


def generate_rows(options):
    if options.mnist:
        timing, row = measure_prediction("mnist", options.mnist, "--net neural-ode --yes", 40 * 60)
        yield row
        yield create_limit_row("Its peak memory", timing.peak_gb, 18, "GB")
