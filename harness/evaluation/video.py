"""Films an episode: enlarges and captions its frames, and encodes them as H.264 in MP4."""

import io
from collections.abc import Callable, Mapping, Sequence

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from envs.errors import describe_exception
from harness.errors import RunError
from harness.rollout.episode import Episode
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop

_FRAMES_PER_SECOND = 15
# A picture is enlarged by a whole factor, until its longer side has at least so many pixels.
_MIN_SIDE = 640
# The caption's layout, in pixels.
_MARGIN, _LINE_HEIGHT, _SCORE_WIDTH = 6, 22, 104
# The caption has the scores of so many players at most.
_MAX_SCORES = 18
_FOCAL_COLOUR, _OTHER_COLOUR = "#ffe14d", "#b8b8b8"


class Camera(Listener):
    """Films a loop's first episode. A failure only gives a note, as the scores are worth having."""

    def __init__(self, loop: Loop, note: Callable[[str], None]) -> None:
        self._loop = loop
        self._note = note
        self._video: Video | None = Video()
        self._episode: Episode | None = None

    def on_start(self, episode: Episode) -> None:
        if self._episode is None:
            self._episode = episode
            self._film(episode)

    def after_step(self) -> None:
        if self._episode and self._episode in self._loop.stepped:
            self._film(self._episode)

    def finish(self) -> bytes | None:
        """Return the MP4 file, if there is one."""
        return self._video.finish() if self._video else None

    def _film(self, episode: Episode) -> None:
        if self._video is None:
            return
        adapter, totals = self._loop.adapter, self._loop.seats.returns
        returns = [
            (totals.item(seat), not episode.players[agent].is_guest)
            for agent, seat in episode.seats.items()
        ]
        boxes = {slot: box for slot, box in adapter.boxes(episode.game).items() if returns[slot][1]}
        try:
            self._video.add(adapter.picture(episode.game), episode.length, returns, boxes)
        except Exception as error:
            self._video = None
            cause = f"Rendering raised {describe_exception(error)}."
            self._note(f"There is no video. {error if isinstance(error, RunError) else cause}")


class Video:
    """A video that is encoded in memory, frame by frame."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        self._stream: av.VideoStream | None = None
        self._font = ImageFont.load_default(16)
        # The lines of scores. The first frame fixes them, as all frames must have one size.
        self._score_lines = 0

    def add(
        self,
        frame: object,
        step: int,
        returns: Sequence[tuple[float, bool]],
        boxes: Mapping[int, tuple[int, int, int]],
    ) -> None:
        """Encode what `render()` returned, which must be an array [height, width, 3 or 4].

        `returns` has each player's return so far and whether it is focal. `boxes` has the
        (left, top, side) in `frame` of the players that are to be marked, by their index.
        """
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise RunError(
                "A video needs the environment's render() to return an array of height × width "
                "× 3. Many do so when env.args has render_mode: rgb_array."
            )
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = frame * 255
        picture = Image.fromarray(frame[..., :3].astype(np.uint8))
        pixels = np.asarray(self._annotated(picture, step, returns[:_MAX_SCORES], boxes))
        if self._stream is None:
            options = {"crf": "24", "preset": "veryfast", "tune": "animation", "threads": "1"}
            self._stream = self._container.add_stream("libx264", _FRAMES_PER_SECOND, options)
            self._stream.height, self._stream.width = pixels.shape[:2]
            self._stream.pix_fmt = "yuv420p"
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

    def finish(self) -> bytes:
        """Return the MP4 file. At least one frame must have been added."""
        assert self._stream is not None
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()

    def _annotated(
        self,
        picture: Image.Image,
        step: int,
        returns: Sequence[tuple[float, bool]],
        boxes: Mapping[int, tuple[int, int, int]],
    ) -> Image.Image:
        """Return the picture enlarged, with the marks on it and the caption below it."""
        scale = -(-_MIN_SIDE // max(picture.size))
        width, height = picture.width * scale, picture.height * scale
        columns = max(3, width // _SCORE_WIDTH)
        self._score_lines = self._score_lines or -(-len(returns) // columns) or 1
        caption = 2 * _MARGIN + (1 + self._score_lines) * _LINE_HEIGHT
        size = max(width, columns * _SCORE_WIDTH), height + caption
        # The codec needs an even height and width.
        canvas = Image.new("RGB", (size[0] + size[0] % 2, size[1] + size[1] % 2))
        canvas.paste(picture.resize((width, height), Image.Resampling.NEAREST))
        draw = ImageDraw.Draw(canvas)
        for player, (left, top, side) in boxes.items():
            x, y, length = left * scale, top * scale, side * scale
            draw.rectangle((x - 1, y - 1, x + length, y + length), outline=_FOCAL_COLOUR, width=2)
            place = x + length / 2, max(y - 3, _LINE_HEIGHT / 1.5)
            label = str(player)
            draw.text(place, label, _FOCAL_COLOUR, self._font, "ms", stroke_width=2, stroke_fill=0)
        top = height + _MARGIN
        draw.text((_MARGIN, top), f"Step {step:,}", "white", self._font)
        draw.text((_MARGIN + _SCORE_WIDTH, top), "Focal players", _FOCAL_COLOUR, self._font)
        for player, (earned, is_focal) in enumerate(returns):
            line, column = divmod(player, columns)
            place = _MARGIN + column * _SCORE_WIDTH, top + (1 + line) * _LINE_HEIGHT
            colour = _FOCAL_COLOUR if is_focal else _OTHER_COLOUR
            draw.text(place, f"{player}: {earned:.5g}", colour, self._font)
        return canvas
