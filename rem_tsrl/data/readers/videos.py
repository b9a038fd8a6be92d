"""Decodes the frames of MP4 files with PyAV."""

import numpy as np

from rem_tsrl import errors, files
from rem_tsrl.data import images


def decode_frames(
    path: files.Path, timestamps: np.ndarray, fps: float, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns the frames at the given times as uint8, shape (T, height, width, channels).

    Args:
        path: The video file.
        timestamps: Increasing times in seconds, shape (T,).
        fps: The frame rate. A frame must lie within half a period of each time.
        shape: The height and width to resize each frame to, and its 1 or 3 channels.
    """
    av = errors.import_optional("av", extra="lerobot")
    result = np.empty((len(timestamps), *shape), np.uint8)
    tolerance, index = 0.5 / fps, 0
    with (
        files.open_local_copy(path) as local_path,
        local_path.open("rb") as file,
        av.open(file, format="mp4") as container,
    ):
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        container.seek(int(timestamps[0] / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            while index < len(result) and abs(frame.time - timestamps[index]) <= tolerance:
                pixels = frame.to_ndarray(format="gray" if shape[2] == 1 else "rgb24")
                result[index] = images.resize_images(pixels[None], shape[:2]).reshape(shape)
                index += 1
            if index == len(result):
                return result
            if frame.time > timestamps[index]:
                break
    raise errors.InputError(f"{path} has no frame at {timestamps[index]:.3f} s")
