"""Finds the lessons that a stored run had reached."""

from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.store.run_folder import RunFolder


def lessons_reached(run: RunFolder) -> list[Setting]:
    """Return the settings that replace a run's curriculum with the parameters that it reached.

    Its policies then play the game as they last knew it, and not from the first lesson.
    """
    if (reached := run.summary().get("lesson_index")) is None:
        return []
    spec = resolving.resolve(sources.find(run.path))[0].spec
    indices = reached if isinstance(reached, dict) else {"": reached}
    parameters = env_settings_at(spec, indices, Counters()).parameters
    return [
        Setting(("curriculum",), None, "--inference"),
        *(
            Setting(("env", "parameters", name), each.model_dump(exclude_none=True), "--inference")
            for name, each in parameters.items()
        ),
    ]
