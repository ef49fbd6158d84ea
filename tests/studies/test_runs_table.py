import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allsky.errors import UserError
from allsky.studies.runs_table import read_runs

EXPECTED = [[70e6, 1.4e9, 3.125], [1.3e9, 26e9, 2.5]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "runs.csv"

    def read(content, **columns):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_runs(file, columns)

    return read


def numbers(runs):
    return runs[["parameters", "samples", "loss"]].to_numpy()


@pytest.mark.parametrize(
    "text",
    [
        "N,D,loss\n7e7,1.4e9,3.125\n1300000000,2.6E+10,2.5\n",
        "\ufeffPARAMS;Tokens;Val Loss\r\n70M;1,4B;3,125\r\n1,3b;26 B;2,5\r\n",
        "N;D;loss\n70.000.000;1.400.000.000;3,125\n1 300 000 000;26.000.000.000;2,500",
        'N,D,loss\n"70,000,000","1,400,000,000",3.125\n"1,300,000,000",26B,2.5',
        "Loss, by size\n\nModel Size\tsamples\teval/loss\n\n70M\t1.4B\t3.125\n\t\t\n1.3B\t26B\t2.5",
        "params (M),tokens_B,train_loss,val_loss\n70,1.4,9,3.125\n1300,26,9,2.5",
        "Model Size|Training FLOP|loss\n70M|5.88e17|3.125\n1.3B|2.028e20|2.5",
    ],
)
def test_tables_as_people_save_them(read, text):
    np.testing.assert_allclose(numbers(read(text)[0]), EXPECTED)


@given(st.integers(1, 10**13), st.floats(1e-4, 999), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_separators(read, count, loss, marks):
    row = f"{count:,};{count};{loss:.3e}".translate(str.maketrans(",.", marks))
    expected = [[count, count, float(f"{loss:.3e}")]]
    np.testing.assert_allclose(numbers(read(f"N;D;loss\n{row}")[0]), expected)


def test_rows_keep_their_line_and_words_are_no_loss(read):
    runs, _ = read("title\n\nN,D,loss\n1,2,diverged\n\n1,2,#DIV/0!\n1,2,inf\n1,2,3\n")
    assert runs["loss"].isna().to_dict() == {4: True, 6: True, 7: True, 8: False}


def test_flags_choose_columns(read):
    text = "weights,D,loss,val_loss\n70M,1.4B,9,3.125\n1.3B,26B,9,2.5"
    runs, notes = read(text, parameters="Weights", loss="val_loss")
    np.testing.assert_allclose(numbers(runs), EXPECTED)
    assert "loss from 'val_loss'" in notes[0]
    with pytest.raises(UserError, match="no column 'l1' for --loss-column"):
        read(text, loss="l1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("N,D,loss,val_loss\n1,2,3,4", "Choose one with --loss-column"),
        ("N,D,loss,loss\n1,2,3,4", "Rename"),
        ("N,loss\n1,2", "--samples-column or --flops-column"),
        ("weights,D,loss\n1,2,3", "--parameters-column"),
        ("N,D,loss\n1,2,3\n1,2,3.1.4", "line 3 has loss '3.1.4'"),
        ("N,D,loss\n1,2,3,5", "needs quotes"),
        ("N,D,loss\n1,2,3".encode("utf-16"), "UTF-8"),
        ("\n", "empty"),
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)
