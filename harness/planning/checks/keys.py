"""Checks of the variables that a spec reads, and of the keys that are written out in it."""

from collections.abc import Iterator

from harness import redaction
from harness.errors import InputError
from harness.spec import variables
from harness.spec.resolving import Phase
from harness.spec.yaml_text import dotted


def problems(phase: Phase) -> Iterator[str]:
    """Yield a problem for each variable that is not set, and each key that printing has hidden.

    From here on, messages hide the keys, whether they are written out or in variables.
    """
    data = phase.spec.to_data()
    redaction.remember(data)
    for path, name in variables.places(data):
        try:
            redaction.remember({path[-1]: variables.read(name)})
        except InputError as error:
            yield phase.problem(dotted(path), str(error))
    for key in map(dotted, redaction.find_hidden(data)):
        text = f"the key was left out when this spec was printed. {variables.remedy(key)}"
        yield phase.problem(key, text)


def warnings_about(phase: Phase) -> Iterator[str]:
    """Yield a sentence for each key that is written out, as the run's folder must then keep it."""
    for key in map(dotted, redaction.find(phase.spec.to_data())):
        yield (
            f"{key} holds a key, so the run's folder holds it too and should not be shared. "
            + variables.remedy(key)
        )
