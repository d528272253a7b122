"""The replay buffer and its n-step returns."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.algorithms.common.replay import ReplayBuffer
from harness.data.trajectories import Fragment


@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1), min_size=1, max_size=4
    ),
    st.integers(2, 30),
    st.integers(1, 4),
)
def test_the_buffer_gives_whole_recent_transitions_however_it_has_wrapped(
    batches, capacity, n_step
):
    buffer, expected, count = ReplayBuffer(capacity), {}, 0
    for sequences in batches:
        first = count
        for length, terminated in sequences:
            for row in range(count, count + length):
                later = min(row + n_step, count + length)
                reward = sum(0.5 ** (each - row) * each for each in range(row, later))
                is_final = terminated and later == count + length
                expected[row] = (later, reward, 0 if is_final else 0.5 ** (later - row))
            count += length + 1
        rows = np.arange(first, count, dtype=np.float32)
        lengths, ends = map(np.array, zip(*sequences, strict=True))
        columns = {"length": lengths, "terminated": ends}
        buffer.add(
            Fragment({"row": rows}, {"action": rows, "reward": rows}, columns, None, 1), 0.5, n_step
        )
    now, steps, later = buffer.sample(500, np.random.default_rng(0))
    sampled = zip(now["row"], later["row"], steps["reward"], steps["discount"], strict=True)
    recent = {row: rest for row, rest in expected.items() if row >= count - capacity}
    assert {row: tuple(rest) for row, *rest in sampled} == recent
    assert (now["row"] == steps["action"]).all()
