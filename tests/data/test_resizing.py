import numpy as np
import pytest

from rem_tsrl import errors, load_dataset
from tests import helpers
from tests.data import formats


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.bool_])
@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [
        ((24, 24, 3), (6, 6, 3)),
        ((24, 24, 5), (6, 6, 5)),
        ((24, 24, 1), (6, 6, 1)),
        ((4, 24, 24), (4, 6, 6)),
    ],
)
def test_resizing_keeps_the_dtype_channels_and_orientation(dtype, shape, expected_shape):
    frames = np.zeros((4, 24, 24, min(shape)), dtype)
    frames[:, :12, :, 0] = 200  # The top half of the first channel.
    observations = np.moveaxis(frames, -1, 1) if shape[0] == 4 else frames
    dataset = load_dataset(helpers.create_arrays(4) | {"observations": observations}, image_size=6)
    assert dataset.task.images[0].shape == expected_shape
    (episode,) = dataset
    expected = frames[:, ::4, ::4][:, [0, 1, 4, 5]]
    np.testing.assert_array_equal(episode.observations[:4, [0, 1, 4, 5]], expected, strict=True)


def test_downsampling_averages_pixels():
    stripes = np.tile(np.uint8([0, 200]), (4, 24, 12))
    (episode,) = load_dataset(helpers.create_arrays(4) | {"observations": stripes}, image_size=6)
    np.testing.assert_allclose(episode.observations[..., 1:-1], 100, atol=1)


def test_encoded_frames_are_resized(tmp_path):
    path = formats.write_shard(
        tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode([5, 6])]
    )
    (episode,) = load_dataset(path, image_size=(42, 21))
    np.testing.assert_array_equal(episode.observations[1], np.full((42, 21), 6))


@pytest.mark.parametrize(
    ("shape", "size", "cause"),
    [((3,), 8, "but it has observations vector"), ((9, 9), (8, 8, 3), "HEIGHT,WIDTH")],
)
def test_unusable_image_size_is_rejected(shape, size, cause):
    with pytest.raises(errors.InputError, match=f"--image_size.*{cause}"):
        load_dataset(helpers.create_arrays(4, shape), image_size=size)
