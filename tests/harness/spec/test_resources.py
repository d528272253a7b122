from hypothesis import given
from hypothesis import strategies as st

from harness.spec.blocks.resources import ResourcesSpec


@given(st.integers(0, 40), st.integers(0, 12), st.integers(0, 10**6))
def test_workers_share_all_runners_and_any_total_exactly(runners, learners, total):
    resources = ResourcesSpec(runners=runners, learners=learners)
    own = [resources.runners_of(rank) for rank in range(resources.learner_count)]
    assert [runner for each in own for runner in each] == list(range(resources.runner_count))
    assert 1 <= min(map(len, own)) >= max(map(len, own)) - 1
    assert sum(resources.share_of(each, total) for each in own) == total
    shares = [resources.share_of(range(n, n + 1), total) for n in range(resources.runner_count)]
    assert max(shares) - min(shares) <= 1
    assert resources.cpus == sum(bundle["CPU"] for bundle in resources.bundles())


def test_a_worker_reserves_the_cores_that_its_runners_do_not():
    def cores(**keys):
        return [bundle["CPU"] for bundle in ResourcesSpec(**keys).bundles()]

    assert cores(runners=2, threads=2) == [1, 1, 1]
    assert cores(runners=2, threads=6) == [4, 1, 1]
    assert cores(runners=4, learners=2, runner_threads=True) == [2, 2]
    assert cores(runners=2, learners=2, threads=3) == [3, 3]
