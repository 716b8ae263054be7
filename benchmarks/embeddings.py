"""Embeddings from small pretrained models, computed once and cached in the user's home directory.

The texts are lines of Python's standard library, labeled by their package. The images are
scikit-learn's digits (Alpaydin and Kaynak), each under a random affine transformation.
"""

import sysconfig
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, normalize

CACHE_DIRECTORY = Path.home() / ".cache" / "lightning_qn"
BATCH_SIZE = 100


def sample_stdlib_lines(row_count: int, class_count: int) -> tuple[list[str], Tensor]:
    """Sample distinct lines from the `class_count` largest packages, with the package as label."""
    root = Path(sysconfig.get_path("stdlib"))
    lines_by_package = defaultdict(dict)  # each value is an ordered set
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        package = path.relative_to(root).parts[0]
        if package not in ("test", "site-packages"):
            lines = map(str.strip, path.read_text("latin-1").splitlines())
            long_lines = [line for line in lines if len(line) > 40]
            lines_by_package[package].update(dict.fromkeys(long_lines))
    largest_packages = sorted(lines_by_package.values(), key=len, reverse=True)[:class_count]
    examples = [
        (line, label) for label, lines in enumerate(largest_packages) for line in list(lines)[:2000]
    ]
    indices = torch.randperm(len(examples))[:row_count]
    texts, labels = zip(*(examples[index] for index in indices), strict=True)
    return list(texts), torch.tensor(labels)


def embed_texts(model_id: str, row_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    from transformers import AutoModel, AutoTokenizer

    texts, labels = sample_stdlib_lines(row_count, class_count)
    tokenizer, model = AutoTokenizer.from_pretrained(model_id), AutoModel.from_pretrained(model_id)
    batches = []
    for start in range(0, row_count, BATCH_SIZE):
        options = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
        tokens = tokenizer(texts[start : start + BATCH_SIZE], **options)
        mask = tokens["attention_mask"].unsqueeze(2)
        batches.append((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    embeddings = torch.cat(batches)
    if "sentence" in model_id:
        embeddings = normalize(embeddings)
    return embeddings, labels


def embed_images(model_id: str, row_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    from transformers import AutoModel

    pixels, labels = map(torch.tensor, load_digits(n_class=class_count, return_X_y=True))
    indices = torch.randint(len(pixels), (row_count,))
    transforms = torch.eye(2, 3) + 0.15 * torch.randn(row_count, 2, 3)
    grid = affine_grid(transforms, [row_count, 1, 32, 32], align_corners=False)
    images = grid_sample(pixels[indices].view(-1, 1, 8, 8).float() / 4, grid, align_corners=False)
    model = AutoModel.from_pretrained(model_id)
    batches = [
        model(batch.expand(-1, 3, -1, -1) - 2).pooler_output for batch in images.split(BATCH_SIZE)
    ]
    return torch.cat(batches).flatten(1), labels[indices]


MODELS: dict[str, tuple[Callable[..., tuple[Tensor, Tensor]], str]] = {
    "MiniLM": (embed_texts, "sentence-transformers/all-MiniLM-L6-v2"),
    "E5": (embed_texts, "intfloat/e5-small-v2"),
    "DistilBERT": (embed_texts, "distilbert/distilbert-base-uncased"),
    "ResNet-50": (embed_images, "microsoft/resnet-50"),
}


@torch.no_grad()
def load_embeddings(model_name: str, row_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    """Return embeddings of shape (row_count, width) and their labels, from the cache if present."""
    path = CACHE_DIRECTORY / f"{model_name}-{row_count}-{class_count}.pt"
    if not path.exists():
        torch.manual_seed(0)
        embed_inputs, model_id = MODELS[model_name]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(embed_inputs(model_id, row_count, class_count), path)
    return torch.load(path)
