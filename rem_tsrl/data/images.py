"""Decodes and resizes images, which stay compressed until they are indexed where possible."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from rem_tsrl import errors

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each channel count.


class EncodedImages:
    """A read-only uint8 array of PNG or JPEG files, which indexing decodes.

    Counting, skipping and converting episodes therefore decode nothing.

    Attributes:
        files: The content of each image file.
        origin: The name of the source, for error messages.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, files: Sequence[bytes], origin: str) -> None:
        self.files = files
        self.origin = origin

    def __len__(self) -> int:
        return len(self.files)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """(images, height, width, channels). Grayscale images have no channel axis."""
        return (len(self), *self[0].shape)

    @property
    def is_png(self) -> bool:
        """Whether the files are PNG rather than JPEG."""
        return self.files[0].startswith(b"\x89PNG")

    def __getitem__(self, index: int | slice) -> np.ndarray:
        decode = imagecodecs.spng_decode if self.is_png else imagecodecs.jpeg8_decode
        try:
            if isinstance(index, slice):
                return np.stack([decode(file) for file in self.files[index]])
            return decode(self.files[index])
        except (RuntimeError, ValueError) as error:
            raise errors.InputError(f"{self.origin}: an image is corrupt ({error})") from error

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def read_image_shape(content: bytes) -> tuple[int, ...]:
    """Returns an image file's height, width and channel count, from its header.

    Args:
        content: The file's content.
    """
    image = Image.open(io.BytesIO(content))
    return image.height, image.width, 3 if image.mode == "P" else len(image.getbands())


def load_images(
    files: Sequence[bytes], origin: str, shape: tuple[int, ...], *, resize: bool = False
) -> np.ndarray | EncodedImages:
    """Returns uint8 images of a declared shape. They stay encoded unless one needs conversion.

    Args:
        files: The content of T image files.
        origin: The name of the source, for error messages.
        shape: The height, width and channel count. Other color modes are converted.
        resize: Whether to resize an image of another size, instead of raising `InputError`.
    """
    height, width, channel_count = shape
    mode = _MODES[channel_count]
    headers = [Image.open(io.BytesIO(file)) for file in files]
    if {(image.size, image.mode, image.format) for image in headers} in [
        {((width, height), mode, file_format)} for file_format in ("PNG", "JPEG")
    ]:
        return EncodedImages(files, origin)
    result = np.empty((len(files), *shape), np.uint8)
    for index, file in enumerate(files):
        pixels = np.asarray(Image.open(io.BytesIO(file)).convert(mode))
        if pixels.shape[:2] != (height, width) and not resize:
            raise errors.InputError(
                f"{origin}: an image at step {index} has size {pixels.shape[:2]}, but the "
                f"dataset's is {(height, width)}. Give --image_size to resize them all"
            )
        result[index] = resize_images(pixels[None], (height, width)).reshape(shape)
    return result[..., 0] if channel_count == 1 else result


def resize_images(images: np.ndarray | EncodedImages, size: tuple[int, ...]) -> np.ndarray:
    """Resizes images with an antialiased bilinear filter.

    Args:
        images: Shape (batch, height, width) or (batch, height, width, channels).
        size: The new height and width.

    Returns:
        An array of the same dtype, shape (batch, *size) or (batch, *size, channels).
    """
    if images.shape[1:3] == tuple(size):
        return np.asarray(images)

    def resize_array(pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype != np.uint8 or pixels.shape[2:] not in [(), (3,)]:
            if pixels.ndim == 3:
                return np.dstack([resize_array(channel) for channel in np.moveaxis(pixels, 2, 0)])
            pixels = pixels.astype(np.float32)
        return np.asarray(
            Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BILINEAR)
        )

    result = np.empty((len(images), *size, *images.shape[3:]), images.dtype)
    for index in range(len(images)):
        resized = resize_array(images[index])
        result[index] = resized if result.dtype.kind == "f" else resized.round()
    return result
