"""Decides how a run is carried out, and says why. No other module chooses between these ways."""

import dataclasses

from harness.data.plan import Plan, RunPath
from harness.errors import InputError
from harness.planning import devices, hooks
from harness.planning.room import Room
from harness.planning.sizing import Sizing
from harness.planning.work import Work
from harness.rollout.adapters.kind import kind_of


def with_path(plan: Plan, room: Room, local: bool) -> Plan:
    """Return the plan with its `path`. Its policies, guests and `resources` must be settled."""
    if plan.spec.algorithm.is_stock:
        reason = "RLlib's own runners and learners carry it out, as its config says."
        return dataclasses.replace(plan, path=RunPath(reasons=(reason,)))
    resources = plan.spec.resources
    no_arrays = _why_no_arrays(plan)
    cpu_games = _why_games_on_cpu(plan, room)
    host_samples = cpu_games or devices.why_samples_on_host(plan)
    no_tiles = no_arrays or _why_no_tiles(plan)
    no_kernels = _why_no_kernels(plan) if cpu_games else "they are on a GPU"
    no_values = no_arrays or _why_no_values(plan)
    in_processes = resources.runner_processes > 0 and not local
    sizing = Sizing(plan, room)
    threads = sizing.threads(resources)
    learns_on_gpu = resources.gpus and not (cpu_games and devices.learns_faster_on_cpu(plan))
    can_act_there = learns_on_gpu and not (in_processes or no_arrays)
    acts_on_gpu = not cpu_games or (can_act_there and devices.acts_faster_on_gpu(plan))
    path = RunPath(
        arrays=not no_arrays,
        tiles=not no_tiles,
        kernels=not no_kernels,
        values_from_acting=not no_values,
        runner_processes=in_processes,
        playing_threads=sizing.playing_threads(resources),
        threads=threads,
        image_threads=sizing.most_threads(resources),
        # Threads that share an operation all wait for one that has lost its core.
        build_ahead=kind_of(plan.spec.env).can_build_ahead
        and threads * resources.learner_count < room.cores,
        device=devices.GPU if learns_on_gpu else "cpu",
        acting_device=devices.GPU if acts_on_gpu else "cpu",
        device_games=not cpu_games,
        device_samples=not host_samples,
    )
    if learns_on_gpu:  # Any kernels then only act.
        no_kernels = "they are on a GPU"
    reasons = [
        _either("The games step together, into arrays", "Each game steps by itself", no_arrays),
        _either("The networks' passes are compiled", "The networks learn in torch", no_kernels),
        _either("Acting also gives the critic's values", "The learner computes values", no_values),
    ]
    if any(each.images for each in plan.policies.values()):
        reasons.append(_either("Views are kept as tiles", "Views are kept as pixels", no_tiles))
    if plan.batch_device:
        reasons.append(
            f"The games play on {plan.batch_device}, and each step is copied to the host."
        )
    elif resources.gpus:
        why = "their batch has no tensors on a GPU" if plan.is_batch else cpu_games
        reasons.append(_either("The games play on the GPU", "The games play on the CPU", why))
    if resources.gpus:
        if cpu_games:
            reasons.append(f"The policies act on the {'GPU' if acts_on_gpu else 'CPU'}.")
        else:
            kept = "The samples stay on the GPU"
            reasons.append(_either(kept, "The samples are copied to the host", host_samples))
    if learns_on_gpu and resources.cuda_graphs is None and (code := plan.spec.network_code()):
        reasons.append(
            f"The networks run without CUDA graphs, whose replays would skip the Python of "
            f"{code[0]}. If that keeps nothing from call to call, set resources.cuda_graphs: true."
        )
    return dataclasses.replace(plan, path=dataclasses.replace(path, reasons=tuple(reasons)))


def _why_games_on_cpu(plan: Plan, room: Room) -> str | None:
    spec, games = plan.spec, plan.spec.resources.env_count
    if spec.is_group:  # Each of its runs is sized by itself.
        games = max(games, Work.of(plan).device_games(spec.resources.learner_count))
    reason = devices.why_games_on_cpu(plan, room, games)
    if reason and spec.env.wanted_device == "cuda":
        remedy = "Set it to auto" if spec.resources.gpus else "Add --num-gpus 1, or set it to auto"
        raise InputError(f"env.device: the games cannot play on a GPU, because {reason}. {remedy}.")
    return reason


def _either(fast: str, slow: str, reason: str | None) -> str:
    return f"{slow}, because {reason}." if reason else f"{fast}."


def _why_no_arrays(plan: Plan) -> str | None:
    if not (kind_of(plan.spec.env).has_games or plan.is_batch):
        return "this kind of game has no batched form"
    return hooks.why_single_games(plan.spec)


def _why_no_tiles(plan: Plan) -> str | None:
    spec, side = plan.spec, plan.tile_side
    if not side:
        return "only the compiled engine's full views are made of tiles"
    if not all(each.convolves_by_tile(side) for each in plan.descriptions):
        return f"a first convolution does not have a kernel and a stride of {side}"
    if plan.needs_pixels:
        return "a scripted policy looks at them"
    if callback := hooks.callback_with(spec, ["on_sample_end"]):
        return f"{callback} is given the samples"
    for algorithm in spec.blocks("algorithm").values():
        if algorithm.intrinsic_rewards:
            return f"{algorithm.intrinsic_rewards[0].name} looks at them"
    for algorithm in map(spec.algorithm_for, plan.policies):
        if not algorithm.needs.takes_tiles:
            return f"{algorithm.name} does not take tiles"
    return None


def _why_no_kernels(plan: Plan) -> str | None:
    if plan.has_late_spaces:  # Unity's small minibatches repay loading Numba.
        return None
    if not any(each.has_kernels for each in plan.policies.values()):
        return "only hidden layers and an LSTM on flat inputs are compiled"
    if plan.engine or plan.is_batch:
        return None
    return "a game in Python gains too little to repay loading Numba"


def _why_no_values(plan: Plan) -> str | None:
    """The learner can use them only if it has the same weights and sees the same inputs."""
    spec = plan.spec
    if spec.algorithm.max_lag:
        return "the weights change between acting and learning"
    if callback := hooks.callback_with(spec, ["on_sample_end"]):
        return f"{callback} may change the samples"
    if not any(plan.can_use_values(name, each) for name, each in plan.policies.items()):
        return f"{spec.algorithm.name} needs more here than the values of the acting network"
    return None
