"""Starts an episode, and plays one frame of it."""

import numpy as np

from envs.compiling import compiled
from envs.games import WAIT
from envs.meltingpot.compiled import grid, hooks
from envs.meltingpot.compiled.binomial import binomial
from envs.meltingpot.compiled.intrinsics import lowest_bit, set_to_zero
from envs.meltingpot.compiled.key_order import write_orders
from envs.meltingpot.compiled.rng import below, sample, seed_rng, skip_shuffle
from envs.meltingpot.compiled.rules import avatar_of, is_alive, items, piece_at, state_of
from envs.meltingpot.compiled.world import MAX_CONTROLS, MAX_EVENT_TYPES, NONE, Piece, World

# In place of a game's first action, this starts an episode.
START = -2


@compiled
def play(
    game: int, worlds: np.ndarray, places: np.ndarray, actions: np.ndarray, seeds: np.ndarray
) -> None:
    """Play one frame of a game, whose world is at its entry of `places` [games].

    `actions` are [games, players]. A game that starts takes two `seeds` [games, 2]: one for its
    map, and one for its play.
    """
    if actions[game, 0] == WAIT:
        return
    world = worlds[places[game]]
    world.events.size = 0
    if actions[game, 0] == START:
        _clear(world)
        write_orders(world, seeds[game, 0])
        _start(world, seeds[game, 0], seeds[game, 1])
    else:
        _begin_step(world, actions[game])
    grid.erase_beams(world)
    _run_updaters(world)
    world.frame += 1
    grid.run_requests(world)
    grid.draw_beams(world)
    _finish(world)


@compiled
def _clear(world: World) -> None:
    """Empty a world for a new episode of its `level`. Only the parts in use are touched."""
    level, screen = world.level, world.screen
    for index in range(world.piece_count):
        set_to_zero(world.pieces[index])
    for index in range(len(world.players)):
        set_to_zero(world.players[index])
    for index in range(len(world.groups)):
        world.groups[index].size = 0
    for index in range(len(world.awake)):
        world.awake[index] = 0
    set_to_zero(world.scene)
    world.frame = world.steps = world.piece_count = 0
    world.requests.size = world.beams.size = screen.changed.size = 0
    world.is_running = True
    screen.width, screen.height, screen.is_torus = level.width, level.height, level.is_torus
    for cell in range(level.width * level.height):
        for layer in range(screen.sprites.shape[1]):
            world.occupants[cell, layer] = screen.sprites[cell, layer] = NONE
        for side in range(4):
            screen.stacks[side, cell] = 0
        screen.has_changed[cell] = False


@compiled
def _start(world: World, map_seed: int, play_seed: int) -> None:
    """Create the pieces in an empty world."""
    seed_rng(world.rng, map_seed)
    option = NONE
    for placement in items(world.level.placements):
        if placement.options:
            option = below(world.rng, placement.options)
        elif placement.option == NONE or placement.option == option:
            piece = _add_piece(world, placement.prefab)
            piece.x, piece.y, piece.orientation = placement.x, placement.y, placement.orientation
    seed_rng(world.rng, play_seed)
    seed_rng(world.rng, 1 + below(world.rng, 2**31 - 1))
    for index in range(world.piece_count):
        piece = world.pieces[index]
        if piece.player == NONE:
            _place(world, piece, piece.x, piece.y, piece.orientation)
    _place_avatars(world)
    for index in range(world.piece_count):
        hooks.post_start(world, world.pieces[index])


@compiled
def _add_piece(world: World, prefab: int) -> Piece:
    piece = world.pieces[world.piece_count]
    piece.id = piece.connected = world.piece_count
    world.piece_count += 1
    piece.prefab = prefab
    piece.components = world.level.prefabs[prefab].components
    piece.player = world.level.prefabs[prefab].player
    if piece.player != NONE:
        world.players[piece.player].piece = piece.id
    return piece


@compiled
def _place(world: World, piece: Piece, x: int, y: int, orientation: int) -> None:
    state = world.level.prefabs[piece.prefab].initial_state
    layer = world.level.states[world.level.state_rows[piece.prefab, state]].layer
    if layer != NONE and piece_at(world, x, y, layer) != NONE:
        raise ValueError("Two objects start in the same place")
    piece.x = x
    piece.y = y
    piece.orientation = orientation
    grid.enter_state(world, piece, state, 0)
    hooks.start(world, piece)


@compiled
def _place_avatars(world: World) -> None:
    """Draw the spawn points of each group, and give them to its players in turn."""
    spawns = world.level.spawns
    players = items(world.player_order)
    for group in items(world.spawn_group_order):
        count = 0
        for player in players:
            count += spawns[player].group == group
        if count > world.groups[group].size:
            raise ValueError("Insufficient spawn points")
        sample(world.rng, items(world.groups[group]), count)
    for position, player in enumerate(players):
        group = spawns[player].group
        earlier = 0
        for other in players[:position]:
            earlier += spawns[other].group == group
        point = world.pieces[world.groups[group].items[earlier]]
        orientation = below(world.rng, 4) if spawns[player].faces_anywhere else 0
        _place(world, avatar_of(world, player), point.x, point.y, orientation)


@compiled
def _begin_step(world: World, actions: np.ndarray) -> None:
    """Take the players' actions, and call each piece's `update`, in the order of creation."""
    world.steps += 1
    for index, action in enumerate(actions):
        if not 0 <= action < world.level.action_count:
            raise ValueError("An action is outside the action space.")
        player = world.players[index]
        player.reward = 0
        for control in range(MAX_CONTROLS):
            player.controls[control] = world.level.actions[action, control]
    for word in range(world.piece_count + 63 >> 6):
        awake = world.awake[word]
        while awake:
            hooks.update(world, world.pieces[np.uint64(64 * word + lowest_bit(awake))])
            awake &= awake - 1


@compiled
def _run_updaters(world: World) -> None:
    """Let each updater, from high priority to low, call its rule for its group in random order."""
    for index in items(world.updater_order):
        updater = world.level.updaters[index]
        members = items(world.groups[updater.group])
        count = len(members)
        if updater.is_unordered:
            skip_shuffle(world.rng, count)
        else:
            if updater.probability < 1:
                count = binomial(world.rng, count, updater.probability)
            sample(world.rng, members, count)
        if updater.is_idle:
            continue
        world.argument = updater.argument
        for member in members[:count]:
            piece = world.pieces[np.uint16(member)]
            if world.frame - piece.since >= updater.start_frame:
                hooks.run_rule(world, piece, state_of(world, piece).rules[index])


@compiled
def _finish(world: World) -> None:
    """Write down what the players observe, count their events, and end at the time limit."""
    if world.steps >= world.level.max_steps:
        world.is_running = False
    for index in range(world.level.player_count):
        avatar = avatar_of(world, index)
        hooks.observe(world, avatar)
        camera = world.screen.cameras[index]
        camera.x = avatar.x
        camera.y = avatar.y
        camera.orientation = NONE if avatar.layer == NONE else avatar.orientation
        player = world.players[index]
        if world.steps and not is_alive(world, avatar):
            player.steps_out_of_play += 1
        for column in range(MAX_EVENT_TYPES):
            player.event_counts[column] = 0
    for event in items(world.events):
        for kind in items(world.level.event_types):
            for position, column in enumerate(kind.columns):
                if kind.code == event.code and column != NONE:
                    world.players[int(event.values[position])].event_counts[column] += 1
