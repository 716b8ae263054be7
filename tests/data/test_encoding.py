"""Tests for tables with mixed columns, with scikit-learn pipelines as the reference."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from scipy.sparse import issparse
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_qn.data import encoder
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.splits import split_rows
from lightning_qn.tasks.file_data import FileDataModule
from lightning_qn.tasks.file_loader import FileLoader
from tests.data.test_tables import WEIGHT_DECAY, fit_and_export
from tests.helpers.commands import run_training
from tests.tasks.test_linear import run_predict

PUBLIC_DIRECTORY = Path(__file__).with_name("public")


def make_orders(row_count=200):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "order": [f"{index:05}" for index in range(row_count)],
            "amount": random.uniform(0, 5000, row_count).round(2),
            "region": random.choice(["North", "South East", "Süd"], row_count),
            "member": random.random(row_count) < 0.5,
            "placed": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(300, size=row_count), "D"),
        }
    )
    score = frame.amount / 2000 + frame.member + (frame.region == "North") - 2
    frame["label"] = np.where(score > random.normal(size=row_count), "kept", "lost")
    for offset, name in enumerate(["amount", "region", "placed"]):
        frame.loc[offset::17, name] = None
    return frame


ORDERS = make_orders()


def convert_dates(frame, name):
    dates = pd.to_datetime(frame[name])
    days = (dates - pd.Timestamp(0)).dt.days
    return frame.assign(**{name: days}, weekday=dates.dt.day_of_week)


def fit_pipeline(frame, target, numeric, categorical):
    """Return the optimal objective and the fitted pipeline."""
    labels = frame[target]
    is_regression = labels.dtype.kind == "f"
    penalty = WEIGHT_DECAY * len(frame)
    model = (
        Ridge(penalty)
        if is_regression
        else LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-13)
    )
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric),
        (MissingIndicator(error_on_new=False), numeric),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categorical),
    )
    pipeline = make_pipeline(transformer, model).fit(frame, labels)
    if is_regression:
        loss = np.square(pipeline.predict(frame) - labels).mean() / 2
    else:
        loss = log_loss(labels, pipeline.predict_proba(frame))
    return loss + WEIGHT_DECAY / 2 * np.square(model.coef_).sum(), pipeline


def prepare_orders(frame):
    frame = convert_dates(frame, "placed")
    # A missing date has one indicator, and no weekday.
    weekdays = {f"weekday {day}": frame.weekday == day for day in range(7)}
    return frame.assign(member=frame.member.astype(float), **weekdays)


def fit_orders_pipeline(frame):
    frame = prepare_orders(frame)
    numeric = ["amount", "member", "placed"]
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric),
        (MissingIndicator(error_on_new=False), numeric),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["region"]),
        ("passthrough", [f"weekday {day}" for day in range(7)]),
    )
    model = LogisticRegression(C=1 / WEIGHT_DECAY / len(frame), solver="newton-cholesky", tol=1e-13)
    pipeline = make_pipeline(transformer, model).fit(frame, frame.label)
    loss = log_loss(frame.label, pipeline.predict_proba(frame))
    return loss + WEIGHT_DECAY / 2 * np.square(model.coef_).sum(), pipeline


def load_file(path, rank=0, world_size=1, val_fraction=None, **options):
    loader = FileLoader(
        ReadOptions(**options),
        kind="auto",
        standardize=True,
        match_case=None,
        val_fraction=val_fraction,
        seed=0,
        rank=rank,
        world_size=world_size,
    )
    return loader.load_training_file(Path(path))


def get_dense_inputs(shard):
    inputs = shard.tensors[0]
    return (inputs if torch.is_tensor(inputs) else inputs.to_dense()).numpy()


PENGUIN_MEASUREMENTS = [
    "Culmen Length (mm)",
    "Culmen Depth (mm)",
    "Flipper Length (mm)",
    "Body Mass (g)",
    "Delta 15 N (o/oo)",
    "Delta 13 C (o/oo)",
]


@pytest.mark.parametrize(
    ("name", "target", "numeric", "categorical", "options"),
    [
        (
            "penguins-raw.csv",
            "Species",
            ["Sample Number", "Date Egg", *PENGUIN_MEASUREMENTS],
            [
                *["studyName", "Region", "Island", "Stage", "Individual ID", "Clutch Completion"],
                *["Sex", "Comments", "weekday", "month"],
            ],
            {},
        ),
        ("grunfeld.csv", "invest", ["value", "capital", "year"], ["firm"], {}),
        (
            "modechoice.csv",
            "choice",
            ["ttme", "invc", "invt", "gc", "hinc", "psize"],
            ["mode"],
            {"categorical": ["mode"], "id_column": "individual"},
        ),
    ],
)
def test_public_table_matches_sklearn_pipeline(
    name, target, numeric, categorical, options, monkeypatch
):
    path = PUBLIC_DIRECTORY / name
    frame = pd.read_csv(path, sep=None, engine="python")
    if "Date Egg" in frame:
        frame = convert_dates(frame.assign(month=frame["Date Egg"].str[5:7]), "Date Egg")
    loss, pipeline = fit_pipeline(frame, target, numeric, categorical)
    actual_loss = fit_and_export(path, target=target, standardize=True, **options)
    assert actual_loss == pytest.approx(loss, rel=1e-9)
    run_predict(monkeypatch, "model.pt", str(path), "-o", "out.csv")
    predictions = pd.read_csv("out.csv")
    if target == "invest":
        np.testing.assert_allclose(predictions.prediction, pipeline.predict(frame), atol=1e-3)
    else:
        assert predictions.prediction.tolist() == pipeline.predict(frame).tolist()
        probabilities = predictions.filter(like="p(")
        np.testing.assert_allclose(probabilities, pipeline.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_unseen_categories_and_missing_cells_match_sklearn(is_sparse, monkeypatch, capsys):
    monkeypatch.setattr(encoder, "_ENTRIES_PER_BLOCK", 1)
    monkeypatch.setattr(encoder, "_MIN_ROWS_PER_BLOCK", 64)
    if is_sparse:
        monkeypatch.setattr(encoder, "MAX_DENSE_ENTRIES", 0)
        monkeypatch.setattr(encoder, "MAX_SPARSE_DENSITY", 1)
    ORDERS.to_csv("orders.csv", index=False)
    loss, pipeline = fit_orders_pipeline(ORDERS)
    actual_loss = fit_and_export("orders.csv", target=None, id_column="Order", standardize=True)
    assert actual_loss == pytest.approx(loss, rel=1e-9)
    assert torch.load("model.pt", weights_only=True)["linear_model"] == 3

    new_orders = ORDERS[:5].drop(columns="label").assign(order=["007", "12", "=A1", "A-7", "5"])
    new_orders.loc[3, "region"] = "Atlantis"
    new_orders.assign(region=new_orders.region.str.upper()).to_excel("new.xlsx", index=False)
    run_predict(monkeypatch, "model.pt", "new.xlsx", "-o", "out.csv")
    assert "'ATLANTIS'" in capsys.readouterr().err
    expected = pipeline.predict_proba(prepare_orders(new_orders))
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 2:], expected, atol=1e-6)

    new_orders.to_csv("new.csv")
    escaped = ["'007", "12", "'=A1", "A-7", "5"]
    for flags, identifiers in [([], escaped), (["--raw"], new_orders.order.tolist())]:
        run_predict(monkeypatch, "model.pt", "new.csv", "-o", "out.csv", *flags)
        assert pd.read_csv("out.csv", dtype=str).order.tolist() == identifiers


def make_date_writer(date_format):
    return lambda path: ORDERS.to_csv(path, index=False, date_format=date_format)


ORDER_WRITERS = {
    **{
        f"dates {index}.csv": make_date_writer(date_format)
        for index, date_format in enumerate(
            [
                *["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y"],
                *["%B %d, %Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT02:00:00+02:00", "%a, %d %b %Y"],
            ]
        )
    },
    "missing tokens.csv": lambda path: ORDERS.to_csv(path, index=False, na_rep="#N/A"),
    "german.csv": lambda path: ORDERS.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%y"),
    "currency.tsv": lambda path: ORDERS.to_csv(path, sep="\t", float_format="${:,.2f}".format),
    "letter case.csv": lambda path: ORDERS.assign(
        region=ORDERS.region.mask(ORDERS.index % 2 == 0, ORDERS.region.str.upper()),
        member=ORDERS.member.map({True: "TRUE", False: "false"}),
    ).to_csv(path),
    "orders.xlsx": lambda path: ORDERS.to_excel(path, index=False),
    "orders.parquet": ORDERS.astype({"region": "category"}).to_parquet,
    "time zone.parquet": ORDERS.assign(
        placed=ORDERS.placed.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ).to_parquet,
}


@pytest.mark.parametrize("name", ORDER_WRITERS)
def test_spelling_does_not_change_inputs(name):
    ORDERS.to_csv("clean.csv", index=False)
    ORDER_WRITERS[name](name)
    actual, expected = (
        get_dense_inputs(load_file(path).train_shard) for path in (name, "clean.csv")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_prediction_uses_training_date_order_and_keeps_rows_of_missing_cells(monkeypatch):
    ORDERS[["amount", "placed", "label"]].to_csv("f.csv", index=False, date_format="%d/%m/%Y")
    fit_and_export("f.csv", target=None, standardize=True)
    Path("new.csv").write_text("amount,placed\n5,01/02/2024\n\n5,2024-02-01\nNA,\n")
    run_predict(monkeypatch, "model.pt", "new.csv", "-o", "out.csv")
    _, first, second, _ = Path("out.csv").read_text().splitlines()
    assert first == second


def test_summary_describes_target_model_and_every_column(messages):
    ORDERS.to_csv("orders.csv", index=False)
    FileDataModule("orders.csv").load(rank=0, world_size=1)
    for text in [
        "The target is 'label'. The model is logistic.",
        "amount: number; missing cells get the mean",
        "region: category, 3 values ('North', 'South East', 'Süd') and missing cells",
        "member: boolean",
        "placed: date, as elapsed time, weekday",
        "order: not a feature (running number; data.numeric=[order]",
    ]:
        assert text in messages.text


def test_options_override_inferred_types_and_missing_values():
    rows = "".join(
        f"{i},{1990 + i},{i % 2},{-999 if i else 4},{'NA' if i % 3 else 'EU'}\n" for i in range(30)
    )
    Path("f.csv").write_text(f"rank,year,code,size,y\n{rows}")
    data = load_file("f.csv", numeric=["rank"], categorical=["code"], missing_values=["-999"])
    assert data.features.names == ["rank", "year", "size", "code=0", "code=1", "size="]
    assert data.targets.classes == ["EU", "NA"]


ROW_INDICES = np.arange(120)
SORTED_LABELS = np.repeat(["kept", "lost", "held"], 40)
NOISY_LABELS = ROW_INDICES / 10 + np.random.default_rng(0).normal(size=120)


@pytest.mark.parametrize(
    ("name", "values", "labels", "is_feature"),
    [
        ("dose", 5 * ROW_INDICES, SORTED_LABELS, True),
        ("n", ROW_INDICES + 1, ROW_INDICES**0.5, True),
        ("Temperatur", ROW_INDICES - 20, NOISY_LABELS, True),
        ("Dosis", ROW_INDICES, NOISY_LABELS > 6, True),
        ("stamp", 17 * 10**14 + ROW_INDICES, NOISY_LABELS, True),
        ("reynolds_number", 1000 + ROW_INDICES**3, NOISY_LABELS, True),
        ("price_index", 100 + ROW_INDICES, NOISY_LABELS, True),
        ("NO", ROW_INDICES**2, NOISY_LABELS, True),
        ("customer", 1000 + ROW_INDICES, NOISY_LABELS, False),
        ("S.No", ROW_INDICES, NOISY_LABELS, False),
        ("userid", ROW_INDICES**3, NOISY_LABELS, False),
        ("PriceListID", ROW_INDICES**3, NOISY_LABELS, False),
        ("Beleg", 1000 + ROW_INDICES, SORTED_LABELS, False),
        ("Beleg", 1000 - ROW_INDICES, np.sort(NOISY_LABELS), False),
        ("Beleg", ROW_INDICES, np.tile(SORTED_LABELS[::2], 2), False),
    ],
)
def test_distinct_integers_are_a_feature_unless_they_identify_rows(
    name, values, labels, is_feature
):
    pd.DataFrame({name: values, "a": ROW_INDICES % 7, "label": labels}).to_csv("f.csv", index=False)
    assert load_file("f.csv").features.names == ([name, "a"] if is_feature else ["a"])


@pytest.mark.parametrize("header", ["conc,y", "order,y", "x,z,y", "y,x,z"])
def test_curve_fit_uses_every_variable(header):
    names = header.split(",")
    frame = pd.DataFrame(dict.fromkeys(names, ROW_INDICES)).assign(y=ROW_INDICES**0.5)
    frame.to_csv("f.csv", index=False)
    assert load_file("f.csv").features.names == [name for name in names if name != "y"]


@pytest.mark.parametrize("first_cell", [[], None])
def test_list_column_with_empty_first_row_is_imputed(first_cell):
    pd.DataFrame({"v": [first_cell, [1, 2], [3, 6]], "y": [0, 1, 0]}).to_parquet("f.parquet")
    data = load_file("f.parquet")
    assert data.features.names == ["v[0]", "v[1]", "v="]
    expected = StandardScaler().fit_transform([[2, 4], [1, 2], [3, 6]])
    np.testing.assert_allclose(get_dense_inputs(data.train_shard), np.c_[expected, [1, 0, 0]])


def test_excel_durations_are_seconds():
    workbook = openpyxl.Workbook()
    for row in [("worked", "y"), (timedelta(hours=8), 0), (timedelta(hours=40), 1)]:
        workbook.active.append(row)
    workbook.save("f.xlsx")
    assert load_file("f.xlsx").features.encoding.columns[0].fill_values == [24 * 3600]


def test_wide_encoding_is_sparse():
    rows = "".join(f"c{index % 2000},{index % 3}\n" for index in range(6000))
    Path("f.csv").write_text(f"a,y\n{rows}")
    matrix = load_file("f.csv").train_shard.tensors[0]._matrix
    assert issparse(matrix)
    assert (matrix.shape, matrix.nnz) == ((6000, 2000), 6000)


def test_split_is_seeded_and_stratified_and_keeps_rare_classes():
    strata = np.repeat([0, 1, 2], [80, 20, 1])
    train_rows, val_rows = split_rows(strata, 0.25, seed=0)
    assert sorted([*train_rows, *val_rows]) == list(range(101))
    assert np.bincount(strata[val_rows], minlength=3).tolist() == [20, 5, 0]
    assert val_rows.tolist() == split_rows(strata, 0.25, seed=0)[1].tolist()
    assert val_rows.tolist() != split_rows(strata, 0.25, seed=1)[1].tolist()
    assert 100 in split_rows(strata, 0.99, seed=0)[0]
    with pytest.raises(ValueError, match="at least one of the 101 rows"):
        split_rows(strata, 0.001, seed=0)


@pytest.mark.parametrize("name", ["f.csv", "f.npz", "f.svm"])
def test_ranks_share_encoding_and_split(name):
    ORDERS.to_csv("f.csv", index=False)
    np.savez("f.npz", X=np.arange(400).reshape(200, 2), y=ORDERS.member)
    Path("f.svm").write_text("".join(f"{i % 2} {i % 7}:{i + 1}\n" for i in range(200)))
    whole = load_file(name, val_fraction=0.2)
    assert whole.val_shard.global_row_count == 40
    for rank in range(3):
        part = load_file(name, rank, world_size=3, val_fraction=0.2)
        assert part.features.encoding == whole.features.encoding
        for actual, expected in [
            (part.train_shard, whole.train_shard),
            (part.val_shard, whole.val_shard),
        ]:
            assert np.array_equal(get_dense_inputs(actual), get_dense_inputs(expected)[rank::3])
            assert torch.equal(actual.tensors[1], expected.tensors[1][rank::3])


@pytest.mark.slow
def test_command_validates_on_held_out_rows_on_two_ranks():
    ORDERS.to_excel("orders.xlsx", index=False)
    result, output = run_training(
        "task=linear",
        "data.path=orders.xlsx",
        "data.id_column=order",
        "data.val_fraction=0.2",
        "data.standardize=true",
        f"task.weight_decay={WEIGHT_DECAY}",
        "seed=3",
        "trainer.devices=2",
    )
    train_rows, val_rows = split_rows((ORDERS.label == "lost").to_numpy(int), 0.2, seed=3)
    loss, pipeline = fit_orders_pipeline(ORDERS.iloc[train_rows])
    held_out = prepare_orders(ORDERS.iloc[val_rows])
    assert result["loss"] == pytest.approx(loss, rel=1e-9)
    assert result["metrics"]["val/loss"] == pytest.approx(
        log_loss(held_out.label, pipeline.predict_proba(held_out)), rel=1e-5
    )
    assert output.count("region: category") == 1
