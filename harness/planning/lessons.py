"""Finds the lessons that a stored run had reached."""

from collections.abc import Sequence

from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.spec.sources import Source
from harness.store.run_folder import RunFolder


def lessons_reached(
    run: RunFolder, source: Source | None = None, settings: Sequence[Setting] = ()
) -> list[Setting]:
    """Return the settings that replace a run's curriculum with the game that it reached.

    Its policies then play the game as they last knew it, and not from the first lesson. The
    run's spec is read from `source` with these `settings`, if one is given.
    """
    if (reached := run.summary().get("lesson_index")) is None:
        return []
    spec = resolving.resolve(source or sources.find(run.path), settings)[0].spec
    indices = reached if isinstance(reached, dict) else {"": reached}
    game = env_settings_at(spec, indices, Counters())
    parameters = game.parameters
    changed = [game.env.model_dump(exclude_none=True)] if game.env else []
    return [
        Setting(("curriculum",), None, "--inference"),
        *(Setting(("env",), block, "--inference") for block in changed),
        *(
            Setting(("env", "parameters", name), each.model_dump(exclude_none=True), "--inference")
            for name, each in parameters.items()
        ),
    ]
