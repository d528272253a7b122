"""Measures the speed of the reference work's matrix products alone, which bounds its training."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

CORES = 2
PLAYERS = 7
EPOCHS = 2
# The input, the hidden layers, and nine logits with one value.
WIDTHS = (363, 128, 128, 10)
ROWS = 256
SECONDS = 3.0


def blas_kernel() -> str:
    """Return the name of the processor that the matrix library has chosen its code for."""
    return next(
        each.get("architecture", "") for each in threadpool_info() if each["user_api"] == "blas"
    )


def limit() -> dict[str, float]:
    """Return the env steps a second that both cores reach if they do nothing else."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(CORES) as pool:
        return {"env_steps_per_second": round(sum(pool.map(_rate, range(CORES))), 1)}


def _rate(seed: int) -> float:
    rng = np.random.default_rng(seed)
    forward, backward = [], []
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(WIDTHS)):
        shapes = [(ROWS, inputs), (outputs, inputs), (ROWS, outputs)]
        source, matrix, target = (rng.random(shape, np.float32) for shape in shapes)
        forward.append((source, matrix.T, target.copy()))
        backward.append((target.T, source, matrix.copy()))
        if depth:
            backward.append((target, matrix, source.copy()))
    # A row is acted on once, and then learned from in each epoch.
    products = forward + EPOCHS * (forward + backward)
    rows = 0
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        for left, right, out in products:
            np.matmul(left, right, out=out)
        rows += ROWS
    return rows / PLAYERS / seconds
