"""Notes for the user on the keys of an ML-Agents file that have no effect, or another, here."""

from collections.abc import Iterator

from harness.spec.mlagents import reading
from harness.spec.mlagents.config import Config, Curriculum, Sampler, Trainer
from harness.spec.mlagents.reading import CheckedFile
from harness.spec.yaml_text import KeyPath

_WITHOUT_EFFECT: dict[KeyPath, str] = {
    ("summary_freq",): "every update is reported",
    ("threaded",): "sampling and learning take turns",
    ("hyperparameters", "save_replay_buffer"): "the buffer is always saved",
    ("framework",): "networks are torch's",
    ("reward_signals", "extrinsic", "network_settings"): "that signal has no network",
    ("reward_signals", "extrinsic", "encoding_size"): "that signal has no network",
}


def notes_on(file: CheckedFile) -> Iterator[str]:
    """Yield a sentence for each key of the file that does not act as in ML-Agents."""
    yield from file.notes
    config = file.config
    draft = file.draft
    for trainer in reading.trainer_paths(draft):
        for key, reason in _WITHOUT_EFFECT.items():
            if draft.get(*trainer, *key):
                yield f"{'.'.join(map(str, key))} has no effect: {reason}."
        if draft.get(*trainer, "network_settings", "goal_conditioning_type") == "hyper":
            yield "goal_conditioning_type has no effect: a goal is an observation like any other."
    for name, given in file.parameters.items():
        lessons = given.curriculum if isinstance(given, Curriculum) else []
        samplers = [given] if isinstance(given, Sampler) else [lesson.value for lesson in lessons]
        if any(sampler.sampler_parameters.seed != -1 for sampler in samplers):
            yield "A sampler's seed has no effect: the run's seed gives each player's sampler one."
        if lessons and lessons[-1].completion_criteria:
            yield f"The completion_criteria of the last lesson of {name} have no effect."
        for criteria in filter(None, (lesson.completion_criteria for lesson in lessons)):
            if criteria.signal_smoothing and "signal_smoothing" in criteria.model_fields_set:
                yield "signal_smoothing has no effect: a reward is a mean over min_lesson_length."
    yield from _trainer_notes(config)
    yield from _run_notes(config)


def _trainer_notes(config: Config) -> Iterator[str]:
    trainers = [*config.behaviors.values(), *filter(None, [config.default_settings])]
    for trainer in trainers:
        yield from _signal_notes(trainer)
        if trainer.trainer_type == "sac" and "time_horizon" in trainer.model_fields_set:
            yield "time_horizon has no effect on sac, which learns from single steps."
    self_play_blocks = [trainer.self_play for trainer in trainers if trainer.self_play]
    if any(other != self_play_blocks[0] for other in self_play_blocks):
        yield "The behaviours' self_play blocks differ. The first one holds for them all."
    if (
        config.default_settings
        and config.default_settings.self_play
        and len(self_play_blocks) < len(trainers)
    ):
        yield "self_play in default_settings holds for every behaviour, also one that clears it."


def _signal_notes(trainer: Trainer) -> Iterator[str]:
    signals = trainer.reward_signals
    if signals.extrinsic is None:
        yield "reward_signals has no extrinsic, so the game's own reward is not learned from."
    interval = getattr(trainer.hyperparameters, "reward_signal_steps_per_update", None)
    if interval and not signals.learned:
        yield "reward_signal_steps_per_update has no effect: only the game's reward is used."
    for name, signal in signals.learned.items():
        given = signal.network_settings.model_fields_set if signal.network_settings else set()
        if signal.encoding_size and signal.network_settings:
            yield f"The encoding_size of {name} has no effect beside its network_settings."
        if unused := sorted(given - {"hidden_units", "num_layers"}):
            yield (
                f"For {name}, {', '.join(unused)} has no effect: a signal has the policy's image "
                "encoder and no memory, and always normalises."
            )


def _run_notes(config: Config) -> Iterator[str]:
    if config.env_settings.seed == -1:
        yield "seed: -1 does not draw a seed at random. --seed chooses one; by default it is 0."
    if config.env_settings.max_lifetime_restarts not in (None, 0, -1):
        yield "max_lifetime_restarts has no effect: restarts are limited by their rate alone."
    if config.torch_settings.device == "mps":
        yield "device: mps has no effect: Apple's GPU is not used, so this trains on the CPU."
    if config.checkpoint_settings.train_model:
        yield "train_model has no effect: a run trains unless it is given --inference."
