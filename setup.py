import pathlib
import re

import setuptools

ROOT = pathlib.Path(__file__).parent
# `make test-lowest` runs the tests with each lower bound in this file installed exactly.
GYMNASIUM = "gymnasium>=1.2"
MUJOCO = ["gymnasium[mujoco]>=1.2", "mujoco>=3.5"]  # Older ones match D4RL's data less well.
PYARROW = "pyarrow>=18"
EXTRAS = {
    "gym": [GYMNASIUM],
    "mujoco": MUJOCO,
    "robotics": [*MUJOCO, "gymnasium-robotics>=1.4.2"],
    "atari": ["ale-py>=0.11.1", GYMNASIUM],
    "minari": [PYARROW],
    "lerobot": ["av>=14.2", PYARROW],
    "tables": ["fastexcel>=0.12", "polars>=1.35.2", PYARROW],
    "gcs": ["google-cloud-storage>=3.7"],  # Older ones cannot decode gzip with today's urllib3.
    "onnx": ["onnx>=1.18", "onnxruntime>=1.20"],
}
# These exclude the latest JAX, Gymnasium or NumPy, so `make test` gives them a second environment.
PINNING_EXTRAS = {
    "minatar": ["gymnax>=1.0.1"],
    "rlds": [
        "tensorflow>=2.20",
        "numpy<2.6",  # TensorFlow, up to 2.22, fails to import with 2.6, and does not declare that.
        "tensorflow-datasets>=4.9.9",
        "importlib-resources>=6.5.2",  # TFDS imports it without declaring it.
        "protobuf>=6.31.1",  # tensorflow-metadata 1.21 needs this without declaring it.
        # Later releases do not import without Reverb, and this one has no other wheel.
        "rlds==0.1.6; sys_platform == 'linux' and platform_machine == 'x86_64'",
    ],
}
DEVELOPMENT_TOOLS = [
    "furo>=2025.12.19",
    "gcp-storage-emulator>=2026.7.19",
    "hypothesis>=6.187.2",
    "ipykernel>=7.4",
    "mypy>=2.5",
    "myst-parser>=5.2.1",
    "nbclient>=0.11",
    "pandas>=2.2.3",
    "pytest>=9.2",
    "pytest-xdist>=3.8",
    "ruff>=0.17.9",
    "scikit-learn>=1.6",
    "sphinx>=9.2",
    "tensorboard>=2.20",
    "xlsxwriter>=3.2",
]
UNPINNED = {requirement for extra in EXTRAS.values() for requirement in extra}
EXTRAS |= PINNING_EXTRAS | {
    "all": sorted(UNPINNED.union(*PINNING_EXTRAS.values())),
    "dev": sorted(UNPINNED.union(DEVELOPMENT_TOOLS)),
}

setuptools.setup(
    name="rem_tsrl",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "rem_tsrl/__init__.py").read_text())[0],
    description="Offline reinforcement learning on JAX, from 10,000 transitions to 50 million.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.13",  # Colab's version.
    packages=setuptools.find_packages(include=["rem_tsrl*"]),
    package_data={"": ["*.csv", "*.jinja", "py.typed"]},
    install_requires=[
        "absl-py>=1.4",
        "chex>=0.1.90",
        "dm-env>=1.6",
        "filelock>=3.13",
        "flax>=0.11.2",
        "google-crc32c>=1.7",
        "h5py>=3.12.1",
        "imagecodecs>=2025.3.30",
        "jax>=0.7.2",
        "jinja2>=3.1",
        "matplotlib>=3.9.2",
        "numpy>=2.1",
        "optax>=0.2.5",
        "orbax-checkpoint>=0.11.24",
        "pillow>=10.4",
        "platformdirs>=4",
        "pooch>=1.8",
        "protobuf>=5.29.1",
        "pydantic>=2.8",
        "scipy>=1.14.1",
        "tqdm>=4.66",
        "zlib-ng>=0.5",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["rem-tsrl = rem_tsrl.cli:main"]},
)
