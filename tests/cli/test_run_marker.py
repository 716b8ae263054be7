"""Tests of unfinished.json and of its migration from version 1."""

import json
import math
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from lightning_qn.cli.run_marker import extract_run_identity, has_matching_marker, write_marker

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
MARKER_PATH = Path("unfinished.json")


def make_identity(**entries):
    config = {"seed": 0, "trainer": {"precision": "64-true", "devices": 1}, **entries}
    return extract_run_identity(OmegaConf.create(config))


def test_marker_has_version_and_matches_only_same_run():
    write_marker(MARKER_PATH, make_identity(limit=math.nan))
    assert json.loads(MARKER_PATH.read_text())["lightning_qn"] == {"version": 2}
    trainer = {"precision": "64-true", "devices": 2}
    same_run = make_identity(limit=math.nan, metric="seconds", trainer=trainer)
    assert has_matching_marker(MARKER_PATH, same_run)
    assert not has_matching_marker(MARKER_PATH, make_identity(limit=math.nan, seed=1))


@pytest.mark.parametrize(
    ("task", "model_target", "data_target"),
    [
        ("digits", "linear.LinearModel", "digits.Digits"),
        ("linear", "linear.LinearModel", "files.Files"),
        ("burgers", "burgers.Burgers", "collocation.Collocation"),
    ],
)
def test_version_1_targets_migrate_to_those_of_task_config(task, model_target, data_target):
    task_config = OmegaConf.load(CONFIG_DIRECTORY / "task" / f"{task}.yaml")
    identity = make_identity(
        model={"_target_": task_config.model._target_}, data={"_target_": task_config.data._target_}
    )
    version_1_marker = make_identity(
        model={"_target_": f"lightning_qn.app.{model_target}"},
        data={"_target_": f"lightning_qn.app.{data_target}"},
    )
    MARKER_PATH.write_text(json.dumps(version_1_marker))
    assert has_matching_marker(MARKER_PATH, identity)
    assert not has_matching_marker(MARKER_PATH, {**identity, "seed": 1})


def test_version_1_marker_keeps_user_targets():
    identity = make_identity(model={"_target_": "regression.Regression"})
    MARKER_PATH.write_text(json.dumps(identity))
    assert has_matching_marker(MARKER_PATH, identity)


@pytest.mark.parametrize("text", [None, "", '{"seed": ', "[]"])
def test_missing_or_invalid_marker_does_not_match(text):
    if text is not None:
        MARKER_PATH.write_text(text)
    assert not has_matching_marker(MARKER_PATH, make_identity())


def test_newer_version_is_rejected():
    MARKER_PATH.write_text(json.dumps({**make_identity(), "lightning_qn": {"version": 3}}))
    with pytest.raises(ValueError, match="format version 3"):
        has_matching_marker(MARKER_PATH, make_identity())
