from __future__ import annotations

import dataclasses

import pytest

from rem_tsrl import errors
from rem_tsrl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    widths: tuple[int, ...] | None = setting((1,), "Layer widths.")
    limit: float | None = setting(None, "A limit.", high=2)
    flag: bool | None = setting(None, "A flag.")


def test_string_annotations_and_optional_settings_convert_text():
    assert Options().values() == {"widths": (1,), "limit": None, "flag": None}
    options = Options.parse({"widths": "2,3", "limit": "0.5", "flag": "false"})
    assert options.values() == {"widths": (2, 3), "limit": 0.5, "flag": False}
    assert Options.parse({"widths": "None"}).widths is None
    with pytest.raises(errors.InputError, match="limit must be between 0 and 2"):
        Options(limit=3)


def test_an_unsupported_type_is_named():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unsupported(Settings):
        size: int | str = setting(1, "A size.")

    with pytest.raises(errors.InputError, match=r"size has the type int \| str"):
        Unsupported()
