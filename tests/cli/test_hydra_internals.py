"""Contract tests for the private behavior of Hydra and Lightning that the command relies on."""

import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.fabric.strategies.launchers.subprocess_script import _hydra_subprocess_cmd
from omegaconf import OmegaConf

from lightning_qn.cli import hydra_internals


@pytest.fixture(autouse=True)
def _restore_global_state(monkeypatch):
    main_module = sys.modules["__main__"]
    monkeypatch.setattr(main_module, "__spec__", main_module.__spec__)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    yield
    HydraConfig.instance().cfg = None
    GlobalHydra.instance().clear()


@pytest.fixture
def config_path(tmp_path):
    """A primary config directory with one group, whose jobs leave logging unconfigured."""
    directory = tmp_path / "configs"
    (directory / "task").mkdir(parents=True)
    (directory / "task" / "builtin.yaml").write_text("name: builtin")
    (directory / "config.yaml").write_text(
        "defaults: [{task: builtin}, {override hydra/job_logging: none},"
        " {override hydra/hydra_logging: none}]"
    )
    return str(directory)


def test_parse_arguments_accepts_flags_between_overrides():
    options = hydra_internals.parse_arguments(["a=1", "-m", "b=2", "--config-dir", "conf", "c=3"])
    assert options.overrides == ["a=1", "b=2", "c=3"]
    assert (options.multirun, options.config_dir, options.config_name) == (True, "conf", None)


def test_config_loader_searches_primary_and_user_directories(config_path, tmp_path):
    (tmp_path / "user" / "task").mkdir(parents=True)
    (tmp_path / "user" / "task" / "custom.yaml").write_text("name: custom")
    loader = hydra_internals.create_config_loader(config_path, tmp_path / "user")
    assert "task" in loader.list_groups("")
    assert loader.load_configuration("config", [], RunMode.RUN).task.name == "builtin"
    assert loader.load_configuration("config", ["task=custom"], RunMode.RUN).task.name == "custom"


def test_hydra_main_uses_config_path_for_function_in_package(config_path):
    task_names = []

    def record_task_name(config):
        task_names.append(config.task.name)

    hydra_internals.run_hydra_main(record_task_name, config_path)
    assert task_names == ["builtin"]


def test_exported_hydra_config_survives_pickling(config_path):
    pickled_nodes = []

    def export_node(config):
        pickled_nodes.append(pickle.dumps(hydra_internals.export_hydra_config()))

    sys.argv.append("hydra.run.dir=run")
    hydra_internals.run_hydra_main(export_node, config_path)
    HydraConfig.instance().cfg = None
    OmegaConf.clear_resolver("hydra")
    hydra_internals.restore_hydra_config(pickle.loads(pickled_nodes[0]))
    assert HydraConfig.get().runtime.output_dir == str(Path("run").resolve())
    assert OmegaConf.create({"mode": "${hydra:mode}"}).mode == RunMode.RUN


def test_lightning_launches_ranks_with_rank_command():
    hydra_internals.restore_hydra_config({"runtime": {"cwd": "."}, "run": {"dir": "run"}})
    hydra_internals.set_rank_command(find_spec("lightning_qn.cli.job"), ["job.pickle"])
    command, _ = _hydra_subprocess_cmd(local_rank=1)
    assert command[:4] == [sys.executable, "-m", "lightning_qn.cli.job", "job.pickle"]
