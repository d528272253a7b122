"""RLlib's learner, as a shell around a `Worker`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from envs.references import extend_search_path
from harness.data.job import DriverLink, Job
from harness.data.trial_result import TrialResult, outcome_of
from harness.peers import PeerLostError, Peers
from harness.training.gpu import require_cuda
from harness.training.learning import Learning
from harness.training.rllib.env_runner import ArrayEnvRunner
from harness.training.rllib.rl_module import module_of
from harness.training.rllib.runner_process import RunnerProcess, SharedByRunners
from harness.training.runners import Runner
from harness.training.worker import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """What a worker returns in place of raising."""

    result: TrialResult
    # Whether it has only lost another worker, which knows the cause.
    is_secondary: bool = False


class WorkerLearner(TorchLearner):
    """Holds a `Worker`, and shows its networks and optimisers to users' callbacks.

    RLlib places the learners and introduces them to each other. Its own update step is not used: it
    takes experience from elsewhere, and visits every policy's parameters at each step.
    """

    worker: Worker | None = None

    def __init__(self, **options: Any) -> None:
        # Ray Train makes a gloo group next. It is never used, so it need not connect all pairs.
        if options["config"].num_learners:
            os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        super().__init__(**options)

    def build(self) -> None:
        extend_search_path(self.config.plan.search_path)
        if self.config.plan.spec.resources.gpus:
            require_cuda()
        super().build()

    def create_worker(self, job: Job, peers: Peers, link: DriverLink) -> Worker:
        """Make `worker`, without starting it, and return it."""
        plan, self.link = job.plan, link
        indices = [number + 1 for number in plan.spec.resources.runners_of(peers.rank)]

        def make_runners(learning: Learning) -> list[Runner]:
            if plan.path.runner_processes:
                shared = SharedByRunners(self.config)
                return [RunnerProcess(shared, index) for index in indices]
            networks = learning.networks if plan.shares_networks else None
            return [
                ArrayEnvRunner(config=self.config, worker_index=index, networks=networks)
                for index in indices
            ]

        device = torch.device("cpu") if plan.path.device == "cpu" else self.device
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Ray shows each worker all of a node's GPUs.
        self.worker = Worker(job, peers, device, link, make_runners)
        return self.worker

    def attempt(self, work: Callable[["WorkerLearner"], T]) -> T | Failure:
        """Return `work` of this learner, or the `Failure` that ends its worker."""
        try:
            result = work(self)
            self._show_new_policies()
        except Exception as error:
            worker = self.worker
            failed = worker.failure(error) if worker else TrialResult(outcome=outcome_of(error))
            return Failure(failed, isinstance(error, PeerLostError))
        return result

    def shutdown(self) -> None:
        """End the worker's games."""
        worker, self.worker = self.worker, None
        if worker is not None:
            worker.close()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Do nothing, as each algorithm has its own optimiser."""

    def compute_loss_for_module(self, **kwargs: Any) -> NoReturn:
        """Refuse RLlib's own update step, which is the only caller of this abstract method."""
        raise TypeError("This learner trains through its worker, with each `Algorithm`'s own loss.")

    def _show_new_policies(self) -> None:
        """Add them to `module`. RLlib's `add_module` would build copies, and wrap those in DDP."""
        if self.worker is None:
            return
        learning = self.worker.learning
        with self.worker.lock:
            updaters = list(learning.updaters.items())
        for policies, updater in updaters:
            if policies[0] not in self.module:
                for name in policies:
                    self.module.add_module(name, module_of(learning.networks[name]))
                self.register_optimizer(
                    module_id=policies[0], optimizer=updater.optimizer, params=updater.parameters
                )

    def _make_module(self) -> Any:
        """Choose the device, which RLlib offers no public way to do, and build the module."""
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()
