"""Detection of blank cameras. Without graphics, Unity sends blank frames and no error."""

import re

import numpy as np

from envs.unity.sensors import Sensor

EXCHANGES_TO_JUDGE = 30

# Unity's own names for the sensors that render. Old packages send no name.
_RENDERS = re.compile(r"camera|render|visual|^number \d+$", re.IGNORECASE)


class CameraWatch:
    """A check on the first frames of one behaviour's image sensors."""

    def __init__(self, sensors: list[Sensor]) -> None:
        self._sensors = sensors
        # The sensors whose frames have all been of one colour. A single pixel always is.
        self._suspects = [i for i, s in enumerate(sensors) if s.is_picture and min(s.shape[:2]) > 1]
        self._exchanges = 0

    def blank_sensor(self, columns: list[np.ndarray]) -> Sensor | None:
        """Take one exchange's observations, and return a camera that has proved blank, only once.

        A camera is blank if each of its first frames was of one colour. A grid needs no graphics,
        and is all zeros when it is empty, so zeros alone prove nothing.
        """
        if not self._suspects:
            return None
        self._exchanges += 1
        self._suspects = [i for i in self._suspects if (columns[i] == columns[i][:, :1, :1]).all()]
        if self._exchanges < EXCHANGES_TO_JUDGE:
            return None
        blank = self._suspects
        self._suspects = []
        cameras = (
            i for i in blank if _RENDERS.search(self._sensors[i].name) or _is_grey(columns[i])
        )
        return next((self._sensors[index] for index in cameras), None)


def _is_grey(frames: np.ndarray) -> bool:
    return bool(frames.dtype == np.uint8 and 0 < frames.min() == frames.max() < 255)
