"""A run folder holds none of a user's texts, though a warning about the data may quote one."""

import pytest

import tiny
from notebooks import execute
from own_data import load

ROWS = [(f"zebra {tiny.word(number)}", ("sales", "returns")[number % 2]) for number in range(60)]
LINES = [f"{text},{label}" for text, label in ROWS]
POLISH = "zażółć płatność została pobrana"
FILES = {
    "own label": (["text,label", *(f"{label} {text},{label}" for text, label in ROWS)], "zebra"),
    "spills": (["label,text,", "sales,my,zebra", *(f"{b},{a}," for a, b in ROWS)], "zebra"),
    "not UTF-8": (
        ["text,label", *(f"{tiny.word(n)} {POLISH} {line}" for n, line in enumerate(LINES))],
        "płatność",
    ),
}


@pytest.mark.parametrize("doubt", FILES)
def test_a_run_keeps_a_warning_without_its_quote(doubt, tmp_path):
    lines, private = FILES[doubt]
    (data := tmp_path / "data.csv").write_text("\n".join(lines), encoding="cp1250")
    with pytest.warns(UserWarning, match=f"{doubt}.*{private}"):
        load(data)
    model = tiny.save(tmp_path / "bert", "bert", depth=1)
    with pytest.warns(UserWarning, match=doubt) as shown:  # an executed notebook keeps these
        run = execute("01", data=str(data), model=model, run_dir=tmp_path / "run")["run"]
    kept = run.facts("task")["warnings"]
    assert doubt in kept[0] and private not in str([*kept, *(one.message for one in shown)])
