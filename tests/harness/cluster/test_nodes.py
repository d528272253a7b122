"""One run on four Ray nodes, each in a network namespace of its own."""

import pytest

from tests.support import assert_curves_are_whole, lines, score, summary, weights
from tests.support.namespaces import NamespaceCluster, namespaces_problem, sent_bytes

pytestmark = pytest.mark.system

UPDATES, UPDATE, GRADIENT_STEPS = 50, 200, 8
SETTINGS = {
    "network.hidden": [256, 256],
    "algorithm.env_steps_per_update": UPDATE,
    "algorithm.minibatch_size": 100,
    "algorithm.epochs": 2,
    "algorithm.learning_rate": 0.001,
    "resources.learners": 4,
    "stop.env_steps": UPDATES * UPDATE,
}


def test_a_run_sends_only_gradients_and_outlives_a_node(tmp_path):
    if problem := namespaces_problem():
        pytest.skip(problem)
    with NamespaceCluster() as cluster:
        cluster.start(cpus=[1, 1, 1, 1])
        with cluster.train(tmp_path, overrides=SETTINGS) as command:
            command.until_updates(8)
            before = sent_bytes(tmp_path)[1:7]
            cluster.cut_power(3)
            assert command.finish() == 0, command.output
    run = command.run
    assert summary(run)["restarts"] == 1
    assert_curves_are_whole(run, range(UPDATE, UPDATES * UPDATE + 1, UPDATE))
    assert lines(run)[0]["return_per_capita"] < 5
    assert score(run / "policies" / "shared", "envs.probes:Identity") == 10

    # Each of n nodes sends 2 (n - 1) / n gradients, however many workers it has.
    gradients = GRADIENT_STEPS * sum(array.nbytes for array in weights(run).values())
    assert before.min(axis=0) / gradients == pytest.approx([3 / 2] * 4, rel=0.05)
    after = sent_bytes(tmp_path)[-6:].min(axis=0) / gradients
    nodes = len(after := after[after > 0.5])
    assert nodes in (2, 3) and after == pytest.approx([2 - 2 / nodes] * nodes, rel=0.05)
