"""The child's side of `startup`. It imports no more than a user's program would, since that would dilute the ratio."""

import os
import pickle
import sys
import time

from benchmarks import runtimes


def peak_megabytes() -> float:
    # Not getrusage: its peak survives exec, so a child would report its parent's.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM")) * 1024 / 1e6


if __name__ == "__main__":
    loader, path, fed = sys.argv[1:]
    with open(fed, "rb") as feeds:
        getattr(runtimes, loader)(path)(pickle.load(feeds))
    print(1e3 * (time.time() - float(os.environ["BENCHMARK_START_TIME"])), peak_megabytes())
