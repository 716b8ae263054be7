"""Tests that each file variant gives the reference loss, or an error that names the cause."""

import bz2
import csv
import gzip
import lzma
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from lightning_qn.data import excel, npz
from lightning_qn.data.numerals import parse_numbers
from lightning_qn.tasks import prediction, targets
from lightning_qn.tasks.file_data import FileDataModule
from lightning_qn.tasks.linear import LinearModel
from tests.helpers.commands import run_training
from tests.helpers.modules import get_status, make_trainer
from tests.tasks.test_linear import run_predict

INPUTS, CLASS_INDICES = (array[::5] for array in load_iris(return_X_y=True))
LABELS = np.array(["béb", "café crème", "élan"])[CLASS_INDICES]
FRAME = pd.DataFrame(INPUTS, columns=["a", "côté", "c d", "e"]).assign(espèce=LABELS)
CLEAN_CSV = FRAME.to_csv(index=False, lineterminator="\n")
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
WEIGHT_DECAY = 0.01


def fit_sklearn_reference(inputs=INPUTS):
    """Return the optimal objective and the fitted scikit-learn model."""
    model = LogisticRegression(
        C=1 / WEIGHT_DECAY / len(inputs), solver="newton-cholesky", tol=1e-13
    )
    loss = log_loss(LABELS, model.fit(inputs, LABELS).predict_proba(inputs))
    return loss + WEIGHT_DECAY / 2 * np.square(model.coef_).sum(), model


def fit_and_export(path, **options):
    """Fit a LinearModel, write model.pt to the working directory, and return the objective."""
    data = FileDataModule(path, **{"target": "espèce", **options})
    model = LinearModel(**data.load(rank=0, world_size=1))
    trainer = make_trainer(limit_val_batches=0)
    model.optimizer_config = {"_target_": "lightning_qn.LBFGS", "weight_decay": WEIGHT_DECAY}
    trainer.fit(model, datamodule=data)
    data.export(model, Path())
    return get_status(trainer).loss


def make_text_writer(content, encoding="utf-8", compress=bytes):
    return lambda path: Path(path).write_bytes(compress(content.encode(encoding)))


def make_libsvm_writer(compress=bytes):
    def write_file(path):
        dump_svmlight_file(INPUTS, CLASS_INDICES, path, comment="from iris")
        Path(path).write_bytes(compress(Path(path).read_bytes()))

    return write_file


def make_npz_writer(**arrays):
    def write_file(path):
        with Path(path).open("wb") as file:
            np.savez_compressed(file, **arrays)

    return write_file


def make_csv_writer(frame, **options):
    return lambda path: frame.to_csv(path, **{"index": False, **options})


def compress_and_truncate(content):
    return gzip.compress(content)[:-9]


def write_parquet_parts(path):
    Path(path).mkdir()
    Path(path, "_SUCCESS").touch()
    FRAME[:9].to_parquet(Path(path, "part-0.parquet"))
    FRAME[9:].to_parquet(Path(path, "part-1.snappy.parquet"))


def write_workbook(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"Notes": ["Measured in 1936"]}).to_excel(writer, sheet_name="About")
        FRAME.to_excel(writer, sheet_name="Data", startrow=2, startcol=1, index=False)
        writer.sheets["Data"]["A1"] = "Irises"


FILE_WRITERS = {
    "clean.csv": make_text_writer(CLEAN_CSV),
    "semicolons and decimal commas.csv": make_text_writer(SEMICOLON_CSV),
    "semicolons and points.csv": make_text_writer(CLEAN_CSV.replace(",", ";")),
    "tabs.tsv": make_text_writer(CLEAN_CSV.replace(",", "\t")),
    "tabs and decimal commas.csv": make_text_writer(SEMICOLON_CSV.replace(";", "\t")),
    "quoted decimal commas.csv": make_csv_writer(FRAME, decimal=","),
    "bars.txt": make_text_writer(CLEAN_CSV.replace(",", " | ")),
    "aligned.dat": make_text_writer(FRAME.to_csv(index=False, sep=" ").replace(" 1", "   1")),
    "spaces after commas.csv": make_text_writer(CLEAN_CSV.replace(",", ", ")),
    "byte-order mark.csv": make_text_writer(CLEAN_CSV, "utf-8-sig"),
    "crlf.csv": make_text_writer(CLEAN_CSV.replace("\n", "\r\n")),
    "cr.csv": make_text_writer(CLEAN_CSV.replace("\n", "\r").rstrip()),
    "title.csv": make_text_writer(f"Irises, measured in 1936\n\nLabel,espèce\n{CLEAN_CSV}"),
    "padded title.csv": make_text_writer(f"espèce;;;;\n;;;;\nsep=;\n{SEMICOLON_CSV}"),
    "empty rows.csv": make_text_writer("\n" + CLEAN_CSV.replace("\n", "\n\n,,,,\n  \n , , \n")),
    "trailing separators.csv": make_text_writer(CLEAN_CSV.replace("\n", ",,\n")),
    "all quoted.csv": make_csv_writer(FRAME, quoting=csv.QUOTE_ALL),
    "line break in the header.csv": make_text_writer(CLEAN_CSV.replace("c d", '"c\nd"')),
    "decomposed accents.csv": make_text_writer(unicodedata.normalize("NFD", CLEAN_CSV)),
    "capitals in the header.CSV": make_text_writer(CLEAN_CSV.replace("espèce", " ESPÈCE ")),
    "labels first.csv": make_csv_writer(FRAME.iloc[:, ::-1]),
    "with row numbers.csv": make_csv_writer(FRAME, index=True),
    "numbered columns.csv": make_csv_writer(pd.DataFrame(INPUTS).assign(espèce=LABELS)),
    "numeric labels.csv": make_csv_writer(
        FRAME.assign(espèce=CLASS_INDICES / 1), sep=";", decimal=","
    ),
    "compressed.CSV.GZ": make_text_writer(SEMICOLON_CSV, compress=gzip.compress),
    "table.PARQUET": FRAME.set_axis(range(60, 0, -2)).astype({"espèce": "category"}).to_parquet,
    "saved twice.csv": make_csv_writer(FRAME.reset_index(names="Unnamed: 0"), index=True),
    "r row names.txt": make_csv_writer(
        FRAME, index=True, index_label=False, sep=" ", quoting=csv.QUOTE_NONNUMERIC
    ),
    "r row names.tsv": make_csv_writer(FRAME, index=True, index_label=False, sep="\t"),
    "running number.csv": make_csv_writer(FRAME.assign(customer=range(1001, 1031))),
    "identifiers.csv": make_csv_writer(FRAME.assign(CustomerID=np.arange(30) ** 3)),
    "names.csv": make_csv_writer(FRAME.assign(name=[f"plant {i}" for i in range(30)])),
    "named index.parquet": FRAME.set_axis(pd.Index(np.arange(30) ** 2, name="plant")).to_parquet,
    "table.parquet.gzip": lambda path: FRAME.to_parquet(path, compression="gzip"),
    "table.parquet.gz": lambda path: Path(path).write_bytes(gzip.compress(FRAME.to_parquet())),
    "partitions": lambda path: FRAME.to_parquet(path, partition_cols=["espèce"]),
    "parts": write_parquet_parts,
    "workbook.xlsx": write_workbook,
    "index.parquet": FRAME.sample(frac=1, random_state=0).to_parquet,
    "lists.parquet": pd.DataFrame({"vector": list(INPUTS), "espèce": LABELS}).to_parquet,
    "embeddings.NPZ": make_npz_writer(
        vectors=INPUTS, espèce=LABELS, ids=np.arange(30), other=INPUTS[:9]
    ),
    "a column of labels.npz": make_npz_writer(
        X=np.asfortranarray(INPUTS), espèce=CLASS_INDICES[:, None]
    ),
    "comments.txt": make_libsvm_writer(),
    "rows.svm.gz": make_libsvm_writer(gzip.compress),
    "rows.BZ2": make_libsvm_writer(bz2.compress),
    "rows.libsvm.xz": make_libsvm_writer(lzma.compress),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_file_variant_matches_sklearn_loss_and_predictions(name, monkeypatch):
    monkeypatch.setattr(prediction, "CELLS_PER_CHUNK", 28)
    FILE_WRITERS[name](name)
    loss, model = fit_sklearn_reference()
    assert fit_and_export(name) == pytest.approx(loss, rel=1e-11)
    run_predict(monkeypatch, "model.pt", name, "-o", "out.csv")
    actual = pd.read_csv("out.csv").iloc[:, 1:]
    expected = model.predict_proba(INPUTS)
    np.testing.assert_allclose(np.sort(actual, 0), np.sort(expected, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("write_file", "options"),
    [
        (make_text_writer(CLEAN_CSV, "cp1252"), {"encoding": "cp1252"}),
        (make_text_writer(CLEAN_CSV.replace(",", "\t"), "utf-16"), {"encoding": "utf-16"}),
        (make_text_writer(CLEAN_CSV.replace("espèce", "Label")), {"target": None}),
        (make_text_writer(CLEAN_CSV.replace("élan", "ÉLAN", 3)), {"match_case": False}),
        (make_text_writer(CLEAN_CSV.replace("élan", "élan.", 3)), {"match_case": False}),
        (make_csv_writer(FRAME.assign(note="seen, twice")), {"ignore": "note"}),
        (make_csv_writer(pd.DataFrame(np.c_[INPUTS, CLASS_INDICES])), {"target": 4}),
    ],
)
def test_option_resolves_ambiguous_file(write_file, options):
    write_file("rows.csv")
    assert fit_and_export("rows.csv", **options) == pytest.approx(
        fit_sklearn_reference()[0], rel=1e-11
    )


VALID_CSV = "a,b,y\n1,2,u\n3,4,v\n"


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        (
            "f.csv",
            make_text_writer(f"{VALID_CSV}5,6\n"),
            ", row 4, column 'y': the label is missing",
        ),
        (
            "f.csv",
            make_text_writer(f"{VALID_CSV}5,red,u\n"),
            ", row 4, column 'b': 'red' is not a finite number",
        ),
        (
            "f.csv",
            make_text_writer(f"{VALID_CSV}5,inf,u\n"),
            ", row 4, column 'b': 'inf' is not a finite number",
        ),
        ("f.csv", make_text_writer(f"{VALID_CSV}5,6,7,u\n"), ", row 4 has a value in column 4"),
        ("f.csv", make_text_writer(f"{VALID_CSV}5,6,7,8,9,u\n"), ", row 4 has"),
        ("f.csv", make_text_writer(f'{VALID_CSV}5,6,"u\n'), ", row 4 opens a quote"),
        ("f.csv", make_text_writer(VALID_CSV.replace("v", "u")), ": every row has the label 'u'"),
        (
            "f.csv",
            make_text_writer(VALID_CSV.replace("v", "U")),
            ", row 3, column 'y': 'U' differs .* letter case",
        ),
        (
            "f.csv",
            make_text_writer(VALID_CSV.replace("y", "z")),
            ": there is no column 'y'.* are 'a', 'b', 'z'",
        ),
        ("f.csv", make_text_writer(VALID_CSV.replace("b", "a")), ": 2 columns are called 'a'"),
        (
            "f.csv",
            make_text_writer(VALID_CSV.replace("v", "é"), "cp1252"),
            ", row 3, column 'y': .* is not UTF-8",
        ),
        ("f.csv", make_text_writer(VALID_CSV, "utf-16"), ": it is not UTF-8"),
        ("f.csv", make_text_writer("1,2,u\n3,4,v\n"), ", row 1 holds data, and no header"),
        (
            "f.csv",
            make_text_writer("a,y\n1,0.5\n2,NA\n3,1.5\n"),
            ", row 3, column 'y': the label is missing",
        ),
        (
            "f.csv",
            make_text_writer("a,y\n1,0.5\n2,1..2\n3,1.5\n"),
            ", row 3, column 'y': '1..2' is text among",
        ),
        (
            "f.csv",
            make_text_writer("a;y\n0,5;u\n0.5;v\n"),
            ", row 3, column 'a': '0.5' does not have ','",
        ),
        (
            "f.tsv",
            make_text_writer("a\ty\n1,250\tu\n2\tv\n"),
            ", row 2, column 'a': '1,250' could have a decimal mark",
        ),
        (
            "f.csv",
            make_text_writer("a,y\n" + "".join(f"1,n{i}\n" for i in range(20))),
            ": .* row identifiers",
        ),
        ("f.csv", make_text_writer("y\nu\nv\n"), ": no column is left as a feature"),
        ("f.csv", make_text_writer("a,b,y\n"), ": it is empty"),
        ("f.csv", make_text_writer("\n\n"), ": it is empty"),
        ("f.parquet", make_text_writer(""), ": it is empty"),
        ("f.parquet", make_text_writer(VALID_CSV), ": .*Parquet"),
        ("f.parquet", pd.DataFrame({"a": [[1], [1, 2]], "y": [0, 1]}).to_parquet, ", row 2, col"),
        ("f.parquet", pd.DataFrame({"a": [1, 2], "y": ["u", None]}).to_parquet, ", row 2, column"),
        ("f.npz", make_npz_writer(X=[[1, 2], [3, np.nan]], y=[0, 1]), r": X\[1, 1\] is nan"),
        (
            "f.npz",
            make_npz_writer(X=np.eye(2), y=[0, np.nan]),
            ", row 2, column 'y': the label is missing",
        ),
        ("f.npz", make_npz_writer(X=np.eye(3), y=[0, 1]), ": it must hold one matrix"),
        (
            "f.npz",
            make_npz_writer(X=np.eye(2), y=np.array(["u", "v"], object)),
            ": it holds Python objects",
        ),
        ("f.npz", make_text_writer(VALID_CSV), " cannot be read"),
        (
            "f.svm.gz",
            make_text_writer("1 1:1\n" * 99, compress=compress_and_truncate),
            " cannot be read",
        ),
        ("f.xls", make_text_writer(VALID_CSV), ": .xls is not supported"),
        ("f.xlsx", make_text_writer(VALID_CSV), " cannot be read"),
        ("f.xlsx", make_npz_writer(X=np.eye(2)), ": it is not a valid .xlsx"),
        *[
            (
                "f.csv",
                make_text_writer(f"Title\n{VALID_CSV}\n5,6,{token}\n"),
                ", row 6, column 'y': the label is missing",
            )
            for token in ("NA", "#N/A", "nan", "?")
        ],
        ("f.npz", make_npz_writer(X=np.eye(3), y=["u", "v", "NA"]), ", row 3, .* is missing"),
        ("f.csv", make_text_writer("1.5,2,y\n3,4,n\n5,6,y\n"), ", row 1 holds data"),
        ("f.csv", make_text_writer("1.5,2,y\n3,4,n\n5,6,n\n"), ", row 1 holds data"),
        ("f.csv", make_text_writer("0,1,n\n3,4,y\n5,6,n\n"), ", row 1 holds data"),
        ("f.csv", make_text_writer("Ann,1,y\nBob,4,n\nCy,6,y\n"), ", row 1 holds data"),
        ("f.csv", make_text_writer("red,y\nblue,n\nred,y\n"), ", row 1 holds data"),
        (
            "f.csv",
            make_text_writer(VALID_CSV.replace("a", "größe"), "cp1252"),
            ": the column name .* is not UTF-8.* cp1252",
        ),
        (
            "f.csv",
            make_text_writer("a,y\nété,u\nhiver,v\n", "cp1252"),
            ", row 2, column 'a': .* is not UTF-8",
        ),
        (
            "f.csv",
            make_text_writer("a,y\n01/02/2024,u\n03/02/2024,v\n"),
            ", row 2, column 'a': .* Set data.date_order",
        ),
        (
            "f.csv",
            make_text_writer("a,y\n2024-02-03,u\n2024-13-05,v\n"),
            ", row 3, column 'a': '2024-13-05' is not a valid date",
        ),
        ("f.csv", make_text_writer("a,y\n$5,u\n€5,v\n"), ", row 3, .* another currency"),
        ("f.parquet", pd.DataFrame({"a": [["u"]] * 2, "y": [0, 1]}).to_parquet, ": .* of numbers"),
    ],
)
def test_error_names_file_row_and_column(name, write_file, message):
    write_file(name)
    with pytest.raises(ValueError, match=name + message):
        FileDataModule(name, target="y").load(rank=0, world_size=1)


@pytest.mark.parametrize("extra_cells", ["7,u", "u,,9"])
@pytest.mark.parametrize("row", [2, 4])
def test_extra_cell_is_rejected(row, extra_cells):
    lines = [*VALID_CSV.splitlines(), "1,1,u", "2,2,v"]
    lines.insert(row - 1, f"5,6,{extra_cells}")
    Path("f.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"row {row} has"):
        FileDataModule("f.csv").load(rank=0, world_size=1)


def test_sizes_above_limits_are_rejected(monkeypatch):
    monkeypatch.setattr(targets, "MAX_CLASS_COUNT", 2)
    monkeypatch.setattr(npz, "MAX_ARRAY_SIZE", 100)
    for name, message in [("clean.csv", "3 classes"), ("embeddings.NPZ", "120 values")]:
        FILE_WRITERS[name](name)
        with pytest.raises(ValueError, match=f"{message}, and the limit is"):
            FileDataModule(name, target="espèce").load(rank=0, world_size=1)


def test_category_and_workbook_limits_are_enforced(monkeypatch):
    rows = "".join(f"c{index // 2},{index % 2}\n" for index in range(20_002))
    Path("f.csv").write_text(f"a,y\n{rows}")
    with pytest.raises(ValueError, match="'a' has 10,001 categories, and the limit is 10,000"):
        FileDataModule("f.csv").load(rank=0, world_size=1)
    write_workbook("f.xlsx")
    for limit in ("MAX_CELL_COUNT", "MAX_WORKBOOK_BYTES"):
        monkeypatch.setattr(excel, limit, 99)
        with pytest.raises(ValueError, match=r"limit (is|of) 99"):
            FileDataModule("f.xlsx", target="espèce").load(rank=0, world_size=1)


def test_all_invalid_cells_are_reported_together():
    Path("f.csv").write_text("a,b,y\n1O,2,1.5\n3,4..5,2.5\n5,6,\nl7,8,3.S\n9,1,4.5\n2,3,5.5\n")
    with pytest.raises(ValueError, match="'1O' is not a finite number") as error:
        FileDataModule("f.csv").load(rank=0, world_size=1)
    cells = re.findall(r"row (\d), column '(.)'", str(error.value))
    assert cells == [("2", "a"), ("5", "a"), ("3", "b"), ("4", "y"), ("5", "y")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z,species\n1,0.5,2,u\n2,1.5,1,v\n", "'y' may be a coordinate"),
        ("x,y,species\n1,0.5,u\n2,1.5,v\n", "'y' may be a coordinate"),
        ("a,smoker,outcome\n1,y,u\n2,n,v\n", "set data.target.* 'a', 'smoker', 'outcome'"),
    ],
)
def test_ambiguous_default_target_is_rejected(text, message):
    Path("f.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        FileDataModule("f.csv").load(rank=0, world_size=1)


def test_npz_array_may_be_ignored_twice_and_identifiers_are_copied(monkeypatch):
    np.savez("f.npz", X=INPUTS, espèce=LABELS, other=INPUTS + 1, ids=np.arange(30) + 5)
    loss = fit_and_export("f.npz", ignore=["other", "OTHER", "other"], id_column="ids")
    assert loss == pytest.approx(fit_sklearn_reference()[0], rel=1e-11)
    run_predict(monkeypatch, "model.pt", "f.npz", "-o", "out.csv")
    assert pd.read_csv("out.csv").ids.tolist() == list(range(5, 35))


@pytest.mark.parametrize(
    ("text", "value"),
    [("$1,200.50", 1200.5), ("-€3", -3), ("(45.5)", -45.5), ("12.5%", 0.125), ("7 EUR", 7)],
)
def test_parses_currencies_and_percentages(text, value):
    assert parse_numbers(pa.array([text]), ".").tolist() == [value]


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_parses_thousands_separators_with_either_decimal_mark(number, marks):
    thousands_separator, decimal_mark = marks
    text = f"{number:,.4f}".translate(str.maketrans(",.", thousands_separator + decimal_mark))
    assert parse_numbers(pa.array([text]), decimal_mark).tolist() == [round(number, 4)]


@pytest.mark.parametrize("name", ["clean.csv", "comments.txt"])
def test_standardization_is_saved_with_model(name, monkeypatch):
    FILE_WRITERS[name](name)
    scaled = StandardScaler().fit_transform(INPUTS)
    loss, model = fit_sklearn_reference(scaled)
    assert fit_and_export(name, standardize=True) == pytest.approx(loss, rel=1e-11)
    if name == "clean.csv":  # predict on a file with reordered columns and no labels
        FRAME.iloc[:4, 3::-1].assign(note="new").to_csv(name, sep=";", decimal=",")
    run_predict(monkeypatch, "model.pt", name, "-o", "out.csv")
    actual = pd.read_csv("out.csv").iloc[:4, 1:]
    np.testing.assert_allclose(actual, model.predict_proba(scaled[:4]), atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "escaped_labels"),
    [
        (["=1+1", "@home", "1-Jan", 'a "b", é'], ["'=1+1", "'@home", "'1-Jan", 'a "b", é']),
        (["007", "7"], ["'007", "'7"]),
        (["+5 up", "1/2", "None"], ["'+5 up", "'1/2", "None"]),
        (["-1", "1"], ["-1", "1"]),
    ],
)
def test_predicted_labels_are_escaped_unless_raw(labels, escaped_labels, monkeypatch):
    pd.DataFrame(np.eye(len(labels))).assign(espèce=labels).to_csv("rows.csv", index=False)
    fit_and_export("rows.csv")
    for flags, expected in [([], escaped_labels), (["--raw"], labels)]:
        run_predict(monkeypatch, "model.pt", "rows.csv", "-o", "out.csv", *flags)
        assert pd.read_csv("out.csv", dtype=str, na_filter=False).prediction.tolist() == expected


@pytest.mark.slow
def test_command_accepts_special_characters_in_names_on_two_ranks():
    Path("mes données (1)").mkdir()
    path = "mes données (1)/iris, 1936.CSV"
    Path(path).write_text(f"Titre\n{SEMICOLON_CSV}", "utf-8-sig")
    FRAME.iloc[:, ::-1].to_parquet("val.parquet")
    result, output = run_training(
        "task=linear",
        f"data.path={path}",
        "data.val_path=val.parquet",
        "data.target=espèce",
        "data.ignore=[côté]",
        "data.standardize=true",
        f"task.weight_decay={WEIGHT_DECAY}",
        "trainer.devices=2",
    )
    scaled = StandardScaler().fit_transform(INPUTS[:, [0, 2, 3]])
    loss, model = fit_sklearn_reference(scaled)
    assert result["loss"] == pytest.approx(loss, rel=1e-11)
    assert result["metrics"]["val/accuracy"] == pytest.approx(model.score(scaled, LABELS))
    assert "Warning" not in output
