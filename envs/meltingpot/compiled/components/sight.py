"""What an avatar has in its line of fire, and in its view."""

from envs.compiling import compiled
from envs.meltingpot.compiled.rules import piece_at
from envs.meltingpot.compiled.world import NONE, Piece, Settings, World

VIEW_REACHES = ("left", "right", "forward", "backward")


@compiled
def _position_from(piece: Piece, right: int, ahead: int) -> tuple[int, int]:
    """Return the position that lies so many cells to a piece's right, and ahead of it."""
    turns = piece.orientation
    return (
        piece.x + (right, ahead, -right, -ahead)[turns],
        piece.y + (-ahead, right, ahead, -right)[turns],
    )


@compiled
def _ray_meets_avatar(world: World, piece: Piece, lane: int, right: int, ahead: int) -> bool:
    """Return whether the first piece on a straight ray, on this piece's layer, is an avatar.

    The ray starts `lane` cells to the piece's right, and does not look at that cell.
    """
    length = abs(right + ahead)
    to_right, to_front = right // max(length, 1), ahead // max(length, 1)
    for step in range(1, length + 1):
        x, y = _position_from(piece, lane + step * to_right, step * to_front)
        found = piece_at(world, x, y, piece.layer)
        if found != NONE:
            return world.pieces[found].player != NONE
    return False


@compiled
def avatars_in_reach(world: World, avatar: Piece, length: int, radius: int) -> int:
    """Return how many avatars Melting Pot expects a beam to hit, by a ray for each of its lanes.

    That is only a guess: any piece stops a ray, and a lane of negative length points backwards.
    """
    count = 0
    for lane in range(-radius, radius + 1):
        count += _ray_meets_avatar(world, avatar, lane, 0, length - abs(lane))
    for side in (-1, 1):
        count += _ray_meets_avatar(world, avatar, 0, side * radius, 0)
    return count


@compiled
def is_in_view(world: World, viewer: Piece, piece: Piece, view: Settings) -> bool:
    """Return whether a piece is in a view, which has the `VIEW_REACHES` as its fields."""
    for right in range(-view.left, view.right + 1):
        for ahead in range(-view.backward, view.forward + 1):
            x, y = _position_from(viewer, right, ahead)
            if piece_at(world, x, y, piece.layer) == piece.id:
                return True
    return False
