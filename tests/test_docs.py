"""The manual's snippets run, its links resolve, and it agrees with the code and with itself."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from lightning.pytorch import LightningModule, Trainer
from omegaconf import OmegaConf
from sklearn.datasets import dump_svmlight_file, load_iris
from torch.utils.data import DataLoader, TensorDataset

import lightning_qn
from lightning_qn import LBFGS, QuasiNewtonMixin
from lightning_qn.cli.resolvers import register_resolvers
from tests.helpers.commands import run_command, run_training

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
RECIPES = ROOT / "docs/recipes.md"  # tests/test_recipes.py runs its scripts
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL_PAGES]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
CONFIG_OVERRIDES = sorted(
    f"{path.parent.name}={path.stem}" for path in ROOT.glob("configs/*/*.yaml")
)
# tests/cli runs the commands that contain these overrides to completion.
OVERRIDES_TESTED_ELSEWHERE = [{"optimizer=lbfgs", "trainer.devices=2"}, {"trainer.devices=1,2,3"}]


def read_code_blocks(page, language):
    blocks = CODE_BLOCK.findall(page.read_text())
    return [code for block_language, code in blocks if block_language == language]


def collect_snippets(language):
    """Return the standalone snippets as test parameters. The tutorial's form a single script."""
    return [
        pytest.param(
            code, id=f"{page.stem}-{index}", marks=pytest.mark.slow if "qn_compile" in code else ()
        )
        for page in PAGES
        if page not in (TUTORIAL, RECIPES)
        for index, code in enumerate(read_code_blocks(page, language))
    ]


class MyExistingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        inputs, targets = batch
        return (self.net(inputs) - targets).square().mean()


class Model(QuasiNewtonMixin, MyExistingModule):
    def configure_optimizers(self):
        return LBFGS(self.parameters())


@pytest.mark.parametrize("code", collect_snippets("python"))
def test_python_snippet_runs_and_its_module_converges(code):
    inputs, layer = torch.randn(12, 3), torch.nn.Linear(3, 1)
    targets = inputs.sum(1, keepdim=True)
    namespace = {
        "__name__": __name__,
        "inputs": inputs,
        "targets": targets,
        "params": list(layer.parameters()),
        "model": layer,
        "layer": layer,
        "LBFGS": LBFGS,
        "Trainer": Trainer,
        "Model": Model,
        "MyExistingModule": MyExistingModule,
    }
    if "devices=4" in code:  # only build the Trainer: tests/trainer/test_fsdp.py trains with FSDP2
        namespace["Trainer"] = lambda **options: Trainer(accelerator="cpu", **options)
    exec(code, namespace)
    if "trainer" in namespace:
        return
    for class_name in re.findall(r"^class (\w+)\(.*(?:Model|Module)\)", code, re.MULTILINE):
        module = namespace[class_name]()
        trainer = Trainer(accelerator="cpu", max_epochs=60, barebones=True)
        trainer.fit(module, DataLoader(TensorDataset(inputs, targets), batch_size=6))
        assert module.net.weight.tolist() == [pytest.approx([1, 1, 1], abs=1e-4)]


@pytest.mark.slow
@pytest.mark.parametrize("code", collect_snippets("bash"))
def test_shell_snippet_runs(code):
    shutil.copytree(ROOT / "examples/own_project", "examples/own_project")
    iris = load_iris(as_frame=True)
    iris.data.assign(species=iris.target_names[iris.target]).to_csv("flowers.csv", index=False)
    for file_name in ("train.svm", "val.svm"):
        dump_svmlight_file(iris.data, iris.target, file_name)
    for line in code.replace("\\\n", "").splitlines():
        program, target, *arguments = shlex.split(line, comments=True)
        if program == "make":
            dry_run_command = ["make", "-nC", ROOT, target, *arguments]
            process = subprocess.run(dry_run_command, capture_output=True)
        elif target == "predict.py":
            process = run_command(*arguments, program=[sys.executable, ROOT / target])
        elif any(overrides <= set(arguments) for overrides in OVERRIDES_TESTED_ELSEWHERE):
            continue
        else:
            assert (program, target) == ("python", "train.py")
            process = run_command(*arguments, "trainer.max_steps=2")
        assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("code", collect_snippets("yaml"))
def test_task_config_snippet_converges(code):
    shutil.copytree(ROOT / "examples/own_project", "project")
    Path("project/conf/task/snippet.yaml").write_text(code + "trainer: {precision: 64-true}")
    result, _ = run_training("--config-dir", "project/conf", "task=snippet")
    assert result["converged"]


def parse_output_line(line):
    """Split `line` into text and numbers, which alternate, starting and ending with text."""
    parts = NUMBER.split(line)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def parse_expected_line(line):
    """Parse `line`, with a tolerance on each number."""
    parts = parse_output_line(line)
    for index in range(1, len(parts), 2):
        # Near the optimum, rounding determines the number of further iterations and evaluations.
        is_count = parts[index + 1].startswith((" iteration", " evaluation"))
        parts[index] = pytest.approx(parts[index], rel=0.5 if is_count else 1e-6, abs=1e-9)
    return parts


@pytest.mark.slow
def test_tutorial_prints_documented_output():
    separator = "-- end of block --"
    code_blocks = read_code_blocks(TUTORIAL, "python")
    Path("tutorial.py").write_text(f"\nprint({separator!r})\n".join(code_blocks))
    process = subprocess.run(
        [sys.executable, "-u", "tutorial.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stdout
    outputs = process.stdout.split(separator)
    for output, expected_output in zip(outputs, read_code_blocks(TUTORIAL, "text"), strict=True):
        # The tutorial omits Lightning's own messages.
        lines = [line for line in output.splitlines() if line.startswith(("LBFGS", "Mean"))]
        expected_lines = expected_output.splitlines()
        assert list(map(parse_output_line, lines)) == list(map(parse_expected_line, expected_lines))


@pytest.mark.parametrize("override", CONFIG_OVERRIDES)
def test_config_composes_and_resolves(override):
    register_resolvers()
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        config = compose("config", [override])
    assert "_target_" in yaml.safe_load(OmegaConf.to_yaml(config, resolve=True))["optimizer"]


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.replace(" ", "-")) for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve_to_files_and_headings(page):
    prose = CODE_BLOCK.sub("", page.read_text())
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            assert anchor in read_heading_anchors(target)


def test_readme_links_to_every_manual_page():
    text = README.read_text()
    assert [page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in text] == []


def test_readme_figures_come_from_result_tables():
    tables = (ROOT / "docs/benchmarks.md").read_text() + (ROOT / "docs/burgers.md").read_text()
    _, _, results = README.read_text().partition("| Measurement |")
    figures = re.findall(r"\d+[.,]\d+(?:e-\d+)?", results.partition("\n\n")[0])
    assert figures
    assert [figure for figure in figures if figure not in tables] == []


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in lightning_qn.__all__ if f"`{name}`" not in text] == []


def test_api_page_signatures_match_constructors():
    (block,) = read_code_blocks(ROOT / "docs/api.md", "text")
    signatures = re.findall(r"(\w+)(\(.*?\))", " ".join(block.split()))
    assert signatures
    for class_name, documented_signature in signatures:
        parameters = inspect.signature(getattr(lightning_qn, class_name)).parameters.values()
        bare_parameters = [inspect.Parameter(param.name, param.kind) for param in parameters]
        assert documented_signature == str(inspect.Signature(bare_parameters))
