"""Encodes frames as H.264 in MP4, which every browser plays."""

import io

import av
import numpy as np

from harness.errors import RunError

_FRAMES_PER_SECOND = 15
# The codec keeps one colour for four pixels, which would smear sprites unless they are doubled.
_DOUBLED_UP_TO = 640


class Video:
    """A video that is encoded in memory, frame by frame."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        self._stream: av.VideoStream | None = None

    def add(self, frame: object) -> None:
        """Encode what `render()` returned, which must be an array [height, width, 3 or 4]."""
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise RunError(
                "A video needs the environment's render() to return an array of height × width "
                "× 3. Many do so when env.args has render_mode: rgb_array."
            )
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = frame * 255
        pixels = frame[..., :3].astype(np.uint8)
        if max(pixels.shape[:2]) <= _DOUBLED_UP_TO:
            pixels = pixels.repeat(2, axis=0).repeat(2, axis=1)
        # The codec needs an even height and width.
        pixels = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")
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
