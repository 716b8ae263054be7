"""Tests of the package as it is installed, outside the repository."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers.commands import run_training

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DISTRIBUTED_PATHS = ("lightning_qn", "configs", "pyproject.toml", "README.md", "LICENSE")


def run_program(*arguments, **options):
    return subprocess.check_output(arguments, text=True, timeout=200, **options)


def list_config_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*.yaml"))


def list_imported_packages(module_name):
    """Return the top-level packages that importing `module_name` loads in a new interpreter."""
    script = f"import sys, {module_name}; print(*sys.modules)"
    module_names = run_program(sys.executable, "-c", script, cwd=ROOT).split()
    return {name.partition(".")[0] for name in module_names}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_trains_on_two_ranks(source, tmp_path):
    """The new environment has its own lightning_qn, and uses this environment's dependencies."""
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    for name in DISTRIBUTED_PATHS:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, source_directory / name)
    venv.create("env")
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = [tmp_path / "env/bin/python", "-m", "pip", "--quiet"]
    if source == "wheel":
        run_program(*pip, "wheel", "--no-deps", source_directory)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run_program(*git, *arguments, cwd=source_directory)
        requirement = f"git+{source_directory.as_uri()}"
    run_program(*pip, "install", "--no-deps", "--ignore-installed", requirement)
    shutil.rmtree(source_directory)

    assert (site_packages / "lightning_qn/py.typed").exists()
    installed_configs = list_config_files(site_packages / "lightning_qn/configs")
    assert installed_configs == list_config_files(ROOT / "configs")
    program = [tmp_path / "env/bin/lightning-qn"]
    result, _ = run_training("optimizer=lbfgs", "trainer.devices=2", program=program)
    assert (result["converged"], result["world_size"]) == (True, 2)


def test_package_imports_torch_and_no_other_large_dependency():
    packages = list_imported_packages("lightning_qn")
    assert "torch" in packages
    assert not packages & {"hydra", "omegaconf", "pandas", "matplotlib", "lightning", "sklearn"}


def test_command_imports_no_training_dependency_before_config_composes():
    packages = list_imported_packages("lightning_qn.cli.main")
    assert not packages & {"pandas", "matplotlib", "lightning", "sklearn"}
