"""Tests of reading curve.csv."""

from lightning_qn.outputs.curve import CurveRow, read_curve


def test_missing_file_has_no_rows(tmp_path):
    assert read_curve(tmp_path) == []


def test_truncated_last_line_is_ignored(tmp_path):
    (tmp_path / "curve.csv").write_text("iteration,seconds,loss,grad_norm\n1,0.5,2.0,3.0\n2,0.7,1.")
    assert read_curve(tmp_path) == [CurveRow(iteration=1, seconds=0.5, loss=2.0, grad_norm=3.0)]
