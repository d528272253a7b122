"""Each private name of Ray that the harness relies on still exists.

An override whose name has changed would silently never be called, so these tests check that Ray
still calls it. Run them first after upgrading Ray.
"""

import contextlib
import importlib
import inspect
import os
import sys
from pathlib import Path

import psutil
import pytest
import ray

from harness.cluster import ray_private
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from harness.errors import RunError
from tests.support import wait_until

# Each has the private names that its source must use. Attributes that are set in a constructor,
# and calls of the methods that we override, can be seen only there.
NAMES = {
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled": [
        "create_token_if_missing"
    ],
    "ray._private.node:Node": [
        "self.start_api_server(",
        "self.start_raylet(",
        "self.get_resource_and_label_spec(),",
        "self.all_processes[",
        "self._ray_params.runtime_env_agent_port,",
        *("def node_id(", "def get_session_dir_path("),
        "shutdown_at_exit",
        "ray_init_cluster",
    ],
    "ray._private.parameter:RayParams": [
        *("num_cpus", "temp_dir", "session_name", "no_monitor", "include_dashboard"),
        *("include_log_monitor", "resource_isolation_config", "_system_config"),
    ],
    "ray._private.resource_isolation_config:ResourceIsolationConfig": [],
    "ray._private.services:start_raylet": [
        *("get_dashboard_dependency_error()", '"--minimal"', "spec.to_resource_dict()"),
        '"--num_prestart_python_workers={}".format(int(resource_and_label_spec.num_cpus))',
    ],
    "ray._private.services:get_node_ip_address": ["ray_constants.ENABLE_RAY_CLUSTER"],
    "ray._private.state:available_resources_per_node": [],
    "ray.experimental.internal_kv:_internal_kv_put": [],
    "ray.experimental.internal_kv:_internal_kv_get": [],
    "ray.experimental.internal_kv:_internal_kv_del": [],
    "ray.experimental.internal_kv:_internal_kv_exists": [],
    "ray.tune:Trainable": ["self._setup_logdir()"],
    "ray.tune.execution.tune_controller:TrialRunnerWrapper": ["self._tune_controller ="],
    "ray.tune.execution.tune_controller:TuneController": [
        *("self._trial_to_actor", "self._actor_manager =", "def stop_trial(", "def get_trial("),
        "self._class_cache.get(trainable_cls)",
    ],
    "ray.air.execution._internal:RayActorManager.clear_actor_task_futures": [],
    "ray.dashboard.modules.dashboard_sdk:SubmissionClient": [
        *("self._do_request(", "self._server_ray_version ="),
    ],
    "ray.tune.experiment:Trial.set_ray_actor": ["self.temporary_state.ray_actor ="],
    "ray.rllib.core.learner.learner_group:LearnerGroup": [
        *("self._workers =", "self._backend_executor =", "self._is_shut_down", "self._learner ="),
    ],
    "ray.train._internal.backend_executor:BackendExecutor.shutdown": ["graceful_termination"],
    "ray.rllib.core.learner.learner:Learner": ["self._make_module()"],
    "ray.rllib.core.learner.torch.torch_learner:TorchLearner": ["self._device ="],
}


@pytest.mark.parametrize("reference", NAMES)
def test_ray_still_has_the_name_and_uses_it(reference):
    module, _, path = reference.partition(":")
    found = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    source = inspect.getsource(found)
    assert [name for name in NAMES[reference] if name not in source] == []


def test_rays_native_code_knows_the_system_settings():
    binary = (Path(ray.__file__).parent / "core/src/ray/raylet").glob("raylet*")
    content = b"".join(path.read_bytes() for path in binary)
    assert [key for key in ray_private.SYSTEM_CONFIG if key.encode() not in content] == []


def test_the_module_that_workers_preload_exists():
    (module,) = ray_private.SYSTEM_CONFIG["preload_python_modules"]
    assert importlib.util.find_spec(module) is not None


def test_ray_takes_itself_for_a_minimal_installation_only_while_a_node_starts():
    from ray._private.utils import get_dashboard_dependency_error

    assert get_dashboard_dependency_error() is None
    imported = sys.modules[ray_private.DASHBOARD_DEPENDENCIES]
    with ray_private._unimportable(ray_private.DASHBOARD_DEPENDENCIES):
        assert isinstance(get_dashboard_dependency_error(), ImportError)
    assert sys.modules[ray_private.DASHBOARD_DEPENDENCIES] is imported


@contextlib.contextmanager
def ray_whose_agents_first(statement, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if sys.argv[0].endswith(('agent.py', os.path.join('agent', 'main.py'))):\n"
        f"    {statement}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    # A bare task needs no torch.
    monkeypatch.setitem(ray_private.SYSTEM_CONFIG, "preload_python_modules", [])
    with confined_to_loopback():
        node = LocalRay()
        try:
            node.start(1, folder / "logs", "WARNING")
            yield node
        finally:
            node.stop()


@pytest.mark.system
def test_a_node_starts_with_late_agents_and_serves_no_metrics(tmp_path, monkeypatch):
    with ray_whose_agents_first("time.sleep(16)", tmp_path, monkeypatch) as node:
        # It is the agent that sets up a task's variables.
        task = ray.remote(runtime_env={"env_vars": {"WORD": "late"}})(lambda: os.environ["WORD"])
        assert ray.get(task.remote(), timeout=300) == "late"
        log = tmp_path / "logs" / "dashboard_agent.log"
        wait_until(lambda: log.exists() and " modules." in log.read_text().partition("Loaded")[2])
        children = psutil.Process(node._services["raylet"].pid).children()
        (agent,) = [each for each in children if "dashboardagent" in str(each.cmdline()).lower()]
        assert [each for each in agent.net_connections() if each.status == "LISTEN"] == []


@pytest.mark.system
def test_a_node_whose_agents_die_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_private, "_AGENT_SECONDS", float("inf"))
    with pytest.raises(RunError, match="agent did not start"):
        ray_whose_agents_first("time.sleep(2); os._exit(1)", tmp_path, monkeypatch).__enter__()
