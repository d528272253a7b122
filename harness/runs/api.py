"""`harness.run`: training from a program or a notebook."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from envs.seeding import seeded_globals
from harness.console.display import Display
from harness.console.signals import Interrupted, Interrupts
from harness.errors import RunError
from harness.runs.launch import launch
from harness.runs.setup.request import Request, RunResult
from harness.spec.draft import Setting
from harness.spec.sources import Experiment, plain_data
from harness.store import remote
from harness.usercode import session


def run(
    spec: Experiment | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    results_dir: str | os.PathLike[str] | None = None,
    run_id: str | None = None,
    resume: bool | str | os.PathLike[str] = False,
    init_from: str | os.PathLike[str] | None = None,
    local: bool = False,
    quiet: bool = False,
    address: str | None = None,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> RunResult:
    """Train until a stop criterion is met. Each argument is the `train` flag of its name.

    `spec` is what `--exp` takes, or a mapping with a spec's keys. `overrides` is `--set`, as in
    `{"stop.env_steps": "1e6"}`. `quiet` prints nothing but warnings.

    Raises `InputError` for what is refused, and `RunError` if the run fails. After Ctrl-C the run
    is saved, and then `KeyboardInterrupt` is raised.
    """
    settings = [Setting.of(k, plain_data(v), "overrides") for k, v in (overrides or {}).items()]
    if init_from is not None:
        settings.append(Setting.of("init_from.run", os.fspath(init_from), "init_from"))
    request = Request(
        spec,
        settings,
        results_dir,
        run_id,
        resume if isinstance(resume, bool) else os.fspath(resume),
        local=local,
        address=address,
    )
    interrupts = Interrupts(owns_process=False)
    try:
        with (
            session.opened(trust_code, accept_changes, is_call=True),
            _keeping_generators(),
            interrupts,
            Display(quiet) as display,
        ):
            result, _ = launch(request, display, interrupts)
    except Interrupted:
        pass
    if interrupts.number is not None:
        # The program's handler is back in place, and decides what the signal does.
        signal.raise_signal(interrupts.number)
        raise Interrupted(interrupts.number)
    raise_unless_finished(result)
    return result


def raise_unless_finished(result: RunResult) -> None:
    """Raise a `RunError` that has the result, if the run has failed or was interrupted."""
    if result.status != "finished":
        cause, _, log = str(result.stop_reason).partition("\n")
        error = RunError(remote.shown(f"{cause} The run is in {result.folder}.\n{log}".rstrip()))
        error.result = result
        raise error


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """Give the caller's global generators back as they were. A local run seeds them."""
    state = torch.get_rng_state() if (torch := sys.modules.get("torch")) else None
    try:
        with seeded_globals(0):
            yield
    finally:
        if torch:
            torch.set_rng_state(state)
        elif torch := sys.modules.get("torch"):
            torch.default_generator.seed()
