"""Notices a camera that shows nothing. Without graphics, Unity sends such frames and no error."""

import numpy as np

from envs.unity.sensors import Sensor

FRAMES_TO_JUDGE = 100


class CameraWatch:
    def __init__(self, sensors: list[Sensor]) -> None:
        # A grid sensor needs no graphics, and may well be empty. One pixel is always one colour.
        self._blank_frames = {
            index: 0
            for index, sensor in enumerate(sensors)
            if sensor.is_picture and min(sensor.shape[:2]) > 1 and "grid" not in sensor.name.lower()
        }

    def blank_sensor(self, columns: list[np.ndarray]) -> int | None:
        """The sensor whose first frames have all been of one colour. It is named only once."""
        for index in list(self._blank_frames):
            frames = columns[index]
            self._blank_frames[index] += len(frames)
            if (frames != frames[:, :1, :1]).any():
                del self._blank_frames[index]
            elif self._blank_frames[index] >= FRAMES_TO_JUDGE:
                del self._blank_frames[index]
                return index
        return None
