"""Finding what `--exp` names, and reading it as one draft for each phase."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from envs import sent
from envs.errors import suggest
from envs.meltingpot.names import DOWNLOAD, SUBSTRATES
from harness import migrations
from harness.errors import InputError
from harness.paths import IMPORT_ROOT, PACKAGE_ROOT
from harness.spec import mlagents, yaml_text
from harness.spec.blocks.variant import VariantSpec
from harness.spec.draft import Draft, Setting, expand_shorthand
from harness.spec.quantities import as_name, parse_name, show
from harness.spec.section import is_reference
from harness.spec.yaml_text import Document, KeyPath

SUBSTRATE_BUDGET = 1_000_000
MAX_PHASES = 100
_MERGED_MAPPINGS = [
    (key,) for key in ("args", "parameters", "bonuses", "components", "function_args")
]

# The folder of the shipped experiments: inside the package in a wheel, and beside it in a checkout.
SHIPPED = next(
    (folder for folder in [PACKAGE_ROOT / "experiments"] if folder.is_dir()),
    IMPORT_ROOT / "experiments",
)


@dataclass
class Source:
    """An experiment as it was read, before flags and defaults: one draft for each phase."""

    drafts: list[Draft]
    # Where the user's modules may lie, besides the working directory.
    folder: Path | None = None
    # Faults in the file that left the rest readable, such as a repeated key.
    problems: list[str] = field(default_factory=list)
    # Only an ML-Agents file has the next three. They are notes for the user, the flags that the
    # file holds (by their names in `checkpoint_settings`), and the settings already applied to it.
    notes: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    applied: list[Setting] = field(default_factory=list)
    # Where the file has each of its `options`.
    option_places: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The experiment's name."""
        return str(self.drafts[0].data["name"])

    def to_yaml(self) -> str:
        """Return the drafts as one spec file, without defaults."""
        version = {"format_version": migrations.FORMAT_VERSION}
        return join_phases([(draft.phase, version | draft.data) for draft in self.drafts])


# What `--exp` or `harness.run` may be given.
Experiment = str | os.PathLike[str] | Mapping[str, Any] | Source


def shipped_experiments() -> dict[str, Path]:
    """Return the file of each experiment that comes with the package, by name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def find(
    experiment: Experiment,
    settings: Sequence[Setting] = (),
) -> Source:
    """Read a shipped experiment, a substrate, a file, a run folder, a factory or a mapping.

    `settings` matter only for an ML-Agents file, whose keys they may name.
    """
    if isinstance(experiment, Source):
        return experiment
    if isinstance(experiment, Mapping):
        return _from_document(
            Document(plain_data(experiment)), "spec", "experiment", None, settings
        )
    text = os.fspath(experiment)
    shipped = shipped_experiments()
    if text in shipped:
        return read(shipped[text])
    if text in SUBSTRATES:
        return find({"name": text, "env": text, "stop": {"env_steps": SUBSTRATE_BUDGET}})
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on an unknown user
    if text and os.path.isdir(path):  # noqa: PTH112 - Path's raises on an overlong name
        if not (path / "spec.yaml").exists():
            raise InputError(f"{path} is a folder without a spec.yaml. Name a spec file.")
        return read(path / "spec.yaml")
    if path.suffix.lower() in (".yaml", ".yml", ".json") or os.sep in text:
        return read(path, settings)
    if ":" in text:
        return find({"name": as_name(text), "env": text})
    if text and os.path.exists(path):  # noqa: PTH110
        return read(path, settings)
    raise InputError(
        f"{show(text)} is not an experiment, a substrate or a file. "
        f"{suggest(text, {*shipped, *SUBSTRATES})} --list shows them all."
    )


def read(
    path: Path, settings: Sequence[Setting] = (), kind: migrations.SpecKind = "spec"
) -> Source:
    """Read a spec file or an ML-Agents file. `kind` says which of a run's files it is."""
    document = yaml_text.read_file(path)
    if kind != "spec" and isinstance(document.data, dict):
        migrations.upgrade_spec(document.data, kind)
    folder = path.absolute().parent
    return _from_document(document, str(path), as_name(path.stem), folder, settings)


def join_phases(phases: list[tuple[str | None, dict[str, Any]]]) -> str:
    """Return the YAML of one spec file that has these (name, data) pairs as its phases."""
    if phases[0][0] is None:
        return yaml_text.dump(phases[0][1])
    shared = {key: phases[0][1][key] for key in ("format_version", "name") if key in phases[0][1]}
    listed = [
        {"name": name, **{key: value for key, value in data.items() if key not in shared}}
        for name, data in phases
    ]
    return yaml_text.dump({**shared, "phases": listed})


def plain_data(value: Any, depth: int = 0) -> Any:
    """Return Python values as a file would give them, so that the stored spec repeats the run."""
    if depth > yaml_text.MAX_DEPTH:
        raise InputError(f"A spec may nest at most {yaml_text.MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {key: plain_data(member, depth + 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(member, depth + 1) for member in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(
        f"A spec holds only text, numbers, lists and mappings, not {show(value)}. "
        "Name your own code as 'module:name'."
    )


def _is_another_systems(path: str) -> bool:
    """Return whether a path is absolute only elsewhere, as in a run moved to or from Windows."""
    forms = PurePosixPath(path), PureWindowsPath(path)
    return not Path(path).is_absolute() and any(form.is_absolute() for form in forms)


def anchor_paths(draft: Draft, folder: Path) -> None:
    """Make the draft's relative paths absolute, in place, starting from `folder`."""

    def absolute(path: Any) -> Any:
        if not isinstance(path, str) or "://" in path or _is_another_systems(path):
            return path
        return sent.anchored(path, folder)

    if paths := draft.get("python_path"):
        members = paths if isinstance(paths, list) else [paths]
        draft.data["python_path"] = [absolute(path) for path in members]
    for block, key in [("init_from", "run"), ("env", "path"), ("env", "fork")]:
        if draft.get(block, key):
            draft.data[block][key] = absolute(draft.get(block, key))
    if isinstance(checkpoints := draft.get("init_from", "checkpoints"), dict):
        checkpoints.update({policy: absolute(path) for policy, path in checkpoints.items()})
    for block in ("env", "evaluation"):
        if draft.get(block, "bots") not in (None, DOWNLOAD):
            draft.data[block]["bots"] = absolute(draft.get(block, "bots"))
    for env in _blocks_with_maps(draft):
        if _is_path(env.get("map")):
            env["map"] = absolute(env["map"])
            # With its text in the spec, the run does not depend on the file. Checking reports it.
            with contextlib.suppress(ValueError):
                env["map"] = VariantSpec(map=env["map"]).map
    if isinstance(maps := draft.get("sweep", "parameters", "env.map"), list):
        maps[:] = [absolute(each) if _is_path(each) else each for each in maps]
    for owner in _blocks_with_demonstrations(draft):
        key = "demonstrations" if "demonstrations" in owner else "cloning"
        owner[key] = absolute(owner[key])
    guests = draft.get("population", "guests")
    if not isinstance(guests, dict):
        return
    for name, guest in guests.items():
        if isinstance(guest, dict) and "run" in guest:
            guest["run"] = absolute(guest["run"])
        elif not is_reference(guest):
            guests[name] = absolute(guest)


def _blocks_with_demonstrations(draft: Draft) -> list[dict[str, Any]]:
    """Return the blocks that have the path of demonstrations, also as the short form of cloning."""
    overrides = draft.get("policies", "overrides")
    owners = [draft.data, *(overrides.values() if isinstance(overrides, dict) else ())]
    found = []
    for block in (owner.get("algorithm") for owner in owners if isinstance(owner, dict)):
        if isinstance(block, dict):
            rewards = block.get("intrinsic_rewards")
            members = [block.get("cloning"), *(rewards if isinstance(rewards, list) else [rewards])]
            found += [m for m in members if isinstance(m, dict) and "demonstrations" in m]
            found += [block] if isinstance(block.get("cloning"), str) else []
    return found


def _blocks_with_maps(draft: Draft) -> list[dict[str, Any]]:
    """Return the `env` blocks of the spec and of its lessons."""
    curriculum = draft.get("curriculum")
    lists = curriculum.values() if isinstance(curriculum, dict) else [curriculum]
    owners = [draft.data, *(each for own in lists if isinstance(own, list) for each in own)]
    blocks = [owner.get("env") for owner in owners if isinstance(owner, dict)]
    return [block for block in blocks if isinstance(block, dict)]


def _is_path(map_or_path: Any) -> bool:
    return isinstance(map_or_path, str) and "\n" not in map_or_path


def expand_shorthands(data: dict[Any, Any]) -> None:
    """Replace each top-level block's bare value by its mapping, in place."""
    for block, value in data.items():
        data[block] = expand_shorthand(block, value) or value


def forget_substrate(draft: Draft) -> None:
    """Unset `env.substrate` in place, before an override puts `substrates` in its stead."""
    if draft.get("env", "substrate"):
        draft.data["env"]["substrate"] = None


def _from_document(
    document: Document, origin: str, name: str, folder: Path | None, settings: Sequence[Setting]
) -> Source:
    data = document.data
    if not isinstance(data, dict):
        found = "is empty" if data is None else "is not a mapping"
        raise InputError(f"{origin} {found}. A spec has `key: value` lines, at least env and stop.")
    origins = {path: f"{origin}:{line}" for path, line in document.lines.items()}
    if mlagents.is_config(data):
        result = mlagents.translate(Draft(data, {**origins, (): origin}), name, settings)
        anchor_paths(result.draft, Path.cwd())  # As `mlagents-learn` reads them.
        repeats = [f"{each} The last one counts, as in ML-Agents." for each in document.repeats]
        return Source(
            [result.draft],
            folder,
            notes=[*repeats, *result.notes],
            options=result.options,
            applied=result.applied,
            option_places=result.option_places,
        )
    migrations.upgrade_spec(data)
    phases = data.pop("phases", None)
    expand_shorthands(data)
    base = Draft({**data, "name": data.get("name") or name}, {**origins, (): origin})
    drafts = _extended(base) if "extends" in data else [base]
    if phases is not None and drafts[0].phase:
        where = base.origin(("phases",))
        raise InputError(f"{where}: phases: {data['extends']} has its own. Leave one of them out.")
    drafts = drafts if phases is None else _split_phases(drafts[0], phases)
    for draft in drafts:
        anchor_paths(draft, folder or Path.cwd())
    return Source(drafts, folder, document.problems)


def _extended(own: Draft) -> list[Draft]:
    """Return the drafts of the shipped experiment that `own` extends, with its values in them."""
    shipped, name = shipped_experiments(), own.data.pop("extends")
    if name is None:
        return [own]
    if not isinstance(name, str) or name not in shipped:
        raise InputError(
            f"{own.origin(('extends',))}: extends: {show(name)} is not a shipped experiment. "
            f"{suggest(name, shipped)}"
        )
    drafts = read(shipped[name]).drafts
    for draft in drafts:
        draft.data.pop("description", None)
        _override(draft, own.data, (), own, ())
        draft.origins |= {at: text for at, text in own.origins.items() if at[:1] == ("phases",)}
    return drafts


def _split_phases(base: Draft, phases: Any) -> list[Draft]:
    well_formed = isinstance(phases, list) and all(isinstance(phase, dict) for phase in phases)
    if not well_formed or not 0 < len(phases) <= MAX_PHASES:
        raise InputError(
            f"{base.origin(('phases',))}: phases: must list 1 to {MAX_PHASES} mappings, "
            "each with a name, a stop and what it overrides."
        )
    drafts: list[Draft] = []
    for index, phase in enumerate(phases):
        draft = base.copy()
        try:
            draft.phase = parse_name(phase.pop("name", None) or f"phase{index + 1}")
        except ValueError as error:
            raise InputError(f"{base.origin(('phases', index))}: a phase's name: {error}") from None
        if any(other.phase == draft.phase for other in drafts):
            where = base.origin(("phases", index))
            raise InputError(f"{where}: two phases are named '{draft.phase}'. Rename one.")
        if index > 0:
            draft.data.pop("init_from", None)  # It applies to the first phase only.
        expand_shorthands(phase)
        _override(draft, phase, (), base, ("phases", index))
        drafts.append(draft)
    return drafts


def _override(
    draft: Draft, values: dict[Any, Any], at: KeyPath, base: Draft, phase: KeyPath
) -> None:
    """Apply a phase's `values` to its draft. `at` is their path, and `phase` the phase's own.

    Blocks are merged key by key. Any other value, such as a schedule, is replaced whole.
    """
    if not at and values.get("substrates"):
        forget_substrate(draft)
    for key, value in values.items():
        path = (*at, key)
        is_block = len(path) == 1 or path[1:] in _MERGED_MAPPINGS
        if is_block and isinstance(value, dict) and isinstance(draft.get(*path), dict):
            _override(draft, value, path, base, phase)
            continue
        draft.apply(Setting(path, value, base.origin((*phase, *path))))
        prefix = (*phase, *path)
        for place, origin in base.origins.items():
            if place[: len(prefix)] == prefix:
                draft.origins[place[len(phase) :]] = origin
