"""Time one workload in this process, and write the result as JSON. `harness.measure` runs it.

It also runs in the peers' environments, so it needs only Python 3.11 and NumPy.
"""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np


def time_workload(module, function, repeats, arguments):
    start = time.perf_counter()
    call = getattr(importlib.import_module(module), function)(**arguments)
    setup_seconds, durations = time.perf_counter() - start, []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = call()
        durations.append(time.perf_counter() - start)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "setup_seconds": setup_seconds,
        "first_seconds": durations[0],
        "warm_seconds": min(durations[1:], default=durations[0]),
        "peak_gb": max(usage.ru_maxrss for usage in usages) * bytes_per_unit / 1e9,
        "result": result,
    }


if __name__ == "__main__":
    timing = time_workload(**json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text(json.dumps(timing, default=lambda a: np.asarray(a).tolist()))
