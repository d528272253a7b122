"""What a trial asks for when it starts again on a cluster that has lost nodes."""

import pytest

from harness.runs.execution.placement import shrunk_to_fit


@pytest.mark.parametrize(
    ("wanted", "cores", "granted"),
    [
        ([1] * 4, [1] * 4, [1] * 4),
        ([1] * 4, [1] * 3, [0.5] * 4),
        ([1] * 64, [16] * 3, [0.7] * 64),
        ([4, 4, 1, 1], [4, 2], [2, 2, 0.7, 0.7]),
    ],
)
def test_the_same_processes_share_the_cores_that_are_left(wanted, cores, granted):
    bundles = shrunk_to_fit([{"CPU": each, "GPU": 0} for each in wanted], cores)
    assert bundles == [{"CPU": each, "GPU": 0} for each in granted]
