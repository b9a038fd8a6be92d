import pytest

from rem_tsrl import errors, load_dataset

TABLE = """temperature,action,reward,terminal,p,can_heat,can_cool
20,heat,1,0,0.5,true,true
21,cool,2,0,1,false,true
19,heat,3,1,0.25,true,false
"""
KEYS = {"propensity_key": "P", "action_mask_key": "can_*"}


def test_metadata_columns_are_matched_to_labels_and_not_observed(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    dataset = load_dataset(tmp_path / "table.csv", **KEYS)
    (episode,) = dataset
    assert dataset.columns.observations == ["temperature"]
    assert dataset.task.actions[0].labels == ("cool", "heat")
    assert episode.propensities.tolist() == [0.5, 1, 0.25]
    assert episode.action_masks[:3].tolist() == [[1, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (("0.25", "25"), {}, "line 4 has 25"),
        (("1,false,true", "1,true,false"), {}, "the action that line 3 takes"),
        (("can_cool", "can_idle"), {}, "'can_cool'"),
        (("", ""), {"action_mask_key": "can_heat"}, "in place of the action"),
        (("", ""), {"propensity_key": "q"}, "column in --propensity_key 'q'"),
    ],
)
def test_invalid_metadata_is_named(tmp_path, cells, options, message):
    (tmp_path / "table.csv").write_text(TABLE.replace(*cells))
    with pytest.raises(errors.InputError, match=message):
        load_dataset(tmp_path / "table.csv", **KEYS | options)
