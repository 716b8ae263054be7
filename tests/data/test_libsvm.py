"""Tests for reading LIBSVM files, inferring targets from labels, and sparse products."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import random_array
from sklearn.datasets import dump_svmlight_file

from lightning_qn.data import libsvm
from lightning_qn.data.features import select_sparse_columns
from lightning_qn.data.labels import Labels
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.reader import prefix_errors_with_path
from lightning_qn.data.shards import read_shard
from lightning_qn.replay.sparse import SparseRows
from lightning_qn.tasks import file_loader
from lightning_qn.tasks.file_data import FileDataModule
from lightning_qn.tasks.targets import infer_targets

CLEAN_TEXT = "+1 1:0.5 4:2\n-1 2:-1\n1 1:1 2:3 4:1e-2\n"


def write_file(text, name="rows.svm", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def load_shard(path, rank=0, world_size=1):
    with prefix_errors_with_path(path):
        return read_shard(path, ReadOptions(), rank, world_size)


def make_labels(values):
    return Labels(np.array(values, dtype=float), np.arange(len(values)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN_TEXT, "utf-8"),
        (CLEAN_TEXT, "utf-8-sig"),
        (CLEAN_TEXT.replace("\n", "\r\n"), "utf-8"),
        (CLEAN_TEXT.replace("\n", "\r"), "utf-8"),
        (CLEAN_TEXT.replace(" ", "\t").rstrip(), "utf-8"),
        (CLEAN_TEXT.replace("\n", "  \n\n  "), "utf-8"),
        (CLEAN_TEXT.replace("e-2", "E-02").replace("-1 2", "-1.0 qid:7 2"), "utf-8"),
        ("# Données\n" + CLEAN_TEXT.replace("\n", " # été\n"), "latin-1"),
    ],
)
def test_formatting_variants_give_same_data(text, encoding):
    shard = load_shard(write_file(text, "My Rows.SVM", encoding))
    assert shard.labels.values.tolist() == [1, -1, 1]
    assert shard.features.columns.tolist() == [1, 2, 4]
    dense = select_sparse_columns(shard.chunk.matrix, shard.features.columns).toarray()
    assert dense.tolist() == [[0.5, 0, 2], [0, -1, 0], [1, 3, 0.01]]


def test_rows_are_sharded_by_rank_across_chunks(monkeypatch):
    monkeypatch.setattr(libsvm, "CHARACTERS_PER_CHUNK", 200)
    matrix = random_array((101, 40), density=0.1, format="csr", rng=0)
    dump_svmlight_file(matrix.toarray(), np.arange(101), "rows.svm", comment="long " * 99)
    for rank in range(3):
        shard = load_shard(Path("rows.svm"), rank, world_size=3)
        assert shard.features.columns.tolist() == sorted(set(matrix.indices))
        selected = select_sparse_columns(shard.chunk.matrix, np.arange(3, 30, dtype=np.int32))
        np.testing.assert_allclose(selected.toarray(), matrix.toarray()[rank::3, 3:30])


@pytest.mark.parametrize(
    "line",
    [
        "My experiment",
        "yes 1:2",
        "1,0.5,2",
        "1 1:0,5",
        "1 3:1 2:1",
        "1 -2:1",
        "1 1:",
        "1 1:nan",
        "inf 1:1",
        "1 99999999999:1",
        "1 2147483647:1",
        "1:1 2:1",
    ],
)
def test_invalid_line_error_gives_line_number(line, monkeypatch):
    monkeypatch.setattr(libsvm, "CHARACTERS_PER_CHUNK", 100)
    with pytest.raises(ValueError, match=rf"rows\.svm, line 32: cannot read '{line}'"):
        load_shard(write_file(f"{CLEAN_TEXT * 10}\n{line}\n{CLEAN_TEXT * 10}"))


@pytest.mark.parametrize(
    ("train_text", "val_text", "kind", "message"),
    [
        ("", None, "auto", "has no rows"),
        ("# nothing\n", None, "auto", "has no rows"),
        ("1 1:1\n1 2:1\n", None, "auto", r"train\.svm: every row has the label 1"),
        ("1\n0\n", None, "auto", "no row has a feature"),
        (CLEAN_TEXT, "2 1:1\n", "auto", r"val\.svm, row 1: the label 2 does not occur"),
        (CLEAN_TEXT + "2 1:1\n", None, "logistic", "needs 2 classes"),
        (CLEAN_TEXT, None, "svm", "'auto', 'logistic', 'softmax', 'least_squares'"),
        (
            "".join(f"{7 * i} 1:1\n" for i in range(20)),
            None,
            "auto",
            "classes or regression targets",
        ),
    ],
)
def test_unusable_data_raises_descriptive_error(train_text, val_text, kind, message):
    val_path = None if val_text is None else write_file(val_text, "val.svm")
    data = FileDataModule(write_file(train_text, "train.svm"), val_path, kind)
    with pytest.raises(ValueError, match=message):
        data.load(rank=0, world_size=1)


def test_weight_count_covers_only_used_columns_and_is_limited(monkeypatch):
    data = FileDataModule(write_file("0 5:1\n1 2000000000:1\n"))
    assert data.load(rank=0, world_size=1) == {"kind": "logistic", "features": 2, "outputs": 1}
    monkeypatch.setattr(file_loader, "MAX_WEIGHT_COUNT", 1)
    with pytest.raises(ValueError, match="need 2 weights, and the limit is 1"):
        data.load(rank=0, world_size=1)


@pytest.mark.parametrize(
    ("labels", "kind", "expected_encoding"),
    [
        ([0, 1, 0], "logistic", [0, 1, 0]),
        ([1, -1], "logistic", [1, 0]),
        ([4, 2], "logistic", [1, 0]),
        ([7, 3, 5, 3], "softmax", [2, 0, 1, 0]),
        ([-1, 0, 1], "softmax", [0, 1, 2]),
        (list(range(1, 31)) * 5, "softmax", list(range(30)) * 5),
        ([0.5, 2, 3], "least_squares", [0.5, 2, 3]),
    ],
)
def test_model_kind_is_inferred_from_labels(labels, kind, expected_encoding):
    labels = make_labels(labels)
    targets = infer_targets("auto", labels)
    assert (targets.kind, targets.encode_labels(labels).tolist()) == (kind, expected_encoding)


def test_minus_one_is_encoded_as_class_zero():
    targets = infer_targets("auto", make_labels([0, 1]))
    assert targets.encode_labels(make_labels([1, -1])).tolist() == [1, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("row_count", [0, 9])
def test_sparse_product_and_gradient_match_dense(row_count, output_count, device):
    matrix = random_array((9, 6), density=0.4, format="csr", rng=0)[:row_count]
    weights = torch.randn(output_count, 6, device=device, requires_grad=True)
    results = []
    for inputs in (SparseRows(matrix), torch.tensor(matrix.toarray()).to(weights)):
        product = inputs @ weights.T
        results.append([product, *torch.autograd.grad(product.sin().sum(), weights)])
    torch.testing.assert_close(*results)
