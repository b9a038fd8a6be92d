"""A run or a sweep never passes off results of earlier code or data as current."""

import importlib
import os
import sys
import time

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import agents, errors
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training.code_checksums import compute_code_record
from tests import helpers

AGENT_SOURCE = '''
import dataclasses
import flax.linen as nn
import jax
import numpy as np
import edited_losses
from rem_tsrl import agents
from rem_tsrl.settings import setting

OFFSETS = np.array([0.25])
UNUSED = 1
TRACED_STEPS = []
CYCLE = {}
CYCLE["a"] = CYCLE


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.relu(nn.Dense(5)(inputs))


@jax.jit
def shift(rewards, sign=1):
    return rewards + sign * OFFSETS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shaped(agents.AGENTS["dqn"]):
    weight: float = setting(0.125, "A weight.")

    def encoder(self):
        return Encoder()

    def update(self, state, batch, key, step):
        """Shapes the rewards."""
        TRACED_STEPS.append(step)
        assert next(iter(CYCLE)) in {"a", "b", "c"}
        reward = edited_losses.scale(shift(batch.reward)) - 3
        return super().update(state, batch._replace(reward=reward), key, step)
'''
LOSSES_SOURCE = "FACTOR = 20\n\n\ndef scale(rewards):\n    return FACTOR * rewards\n"
SETTINGS = helpers.get_tiny_settings("dqn", algo="edited_agent:Shaped")


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    """Returns a function that writes both modules with one replacement, and imports the agent."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    sources = {"edited_agent": AGENT_SOURCE, "edited_losses": LOSSES_SOURCE}

    def unload_modules():
        for name in sources:
            sys.modules.pop(name, None)

    def write_and_import(old="", new="", *, reload=True):
        assert old in AGENT_SOURCE + LOSSES_SOURCE
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        if reload:
            unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("edited_agent").Shaped

    yield write_and_import
    unload_modules()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (" - 3", " + 3", ["edited_agent:Shaped.update"]),
        ("0.125", "0.5", ["edited_agent:Shaped"]),
        ('"dqn"', '"rem"', ["edited_agent:Shaped"]),
        ("Dense(5)", "Dense(6)", ["edited_agent:Encoder.__call__"]),
        ("nn.relu", "nn.tanh", ["edited_agent:Encoder.__call__"]),
        ("0.25", "0.75", ["edited_agent:shift"]),
        ("sign=1", "sign=-1", ["edited_agent:shift"]),
        ("FACTOR = 20", "FACTOR = 30", ["edited_losses:scale"]),
        ("UNUSED = 1", "UNUSED = 2\n\n# A comment.\n", []),
        ("Shapes the rewards.", "Another docstring.", []),
    ],
)
def test_checksums_identify_the_edited_definition(write_modules, old, new, expected):
    original = compute_code_record([write_modules()])
    assert original.list_changes(compute_code_record([write_modules(old, new)])) == expected


def test_built_in_agents_have_no_checksums():
    assert compute_code_record(agents.AGENTS.values()).checksums == {}


def test_run_resumes_with_unchanged_code_and_rejects_edited_code(write_modules):
    write_modules()
    settings = SETTINGS | {"data": helpers.create_arrays_for("dqn"), "workdir": "run"}
    summary = rem_tsrl.train(**settings)
    assert rem_tsrl.train(**settings) == summary
    write_modules("Dense(5)", "Dense(6)")
    for steps in (6, 9):
        with pytest.raises(errors.InputError, match=r"edited_agent:Encoder.__call__ changed"):
            rem_tsrl.train(**settings | {"steps": steps})
    with pytest.raises(errors.InputError, match="Shaped needs. Its code may have changed"):
        rem_tsrl.load_policy("run", algo=SETTINGS["algo"])


@pytest.mark.long
def test_sweep_retrains_edited_code_and_reports_changed_data(write_modules, capsys):
    write_modules()
    arrays = helpers.create_arrays_for("dqn")
    np.savez("data.npz", **arrays)
    trials = [SETTINGS | {"data": "data.npz"}]
    (original,) = rem_tsrl.sweep(trials, "root")

    write_modules("FACTOR = 20", "FACTOR = -20", reload=False)
    (edited,) = rem_tsrl.sweep(trials, "root")
    assert "edited_losses:scale changed" in capsys.readouterr().err
    summaries = [Workdir(f"root/{row['trial']}").read_run_summary() for row in (original, edited)]
    assert summaries[0].policy_checksums != summaries[1].policy_checksums

    write_modules()
    np.savez("data.npz", **arrays | {"rewards": -arrays["rewards"]})
    os.utime("data.npz", (time.time() + 1,) * 2)
    (reverted,) = rem_tsrl.sweep(trials, "root")
    assert (reverted["trial"], reverted["status"]) == (original["trial"], "failed")
    assert "data was" in reverted["cause"]
