import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax.errors import LbmError
from lbm_jax.tools.compare.inputs import read_entries
from lbm_jax.tools.compare.spreadsheet import MAX_BYTES, read_spreadsheet
from lbm_jax.tools.compare.trials import MAX_TRIALS

WORDS = [("0", "1"), ("FALSE", "TRUE"), ("no", " Yes"), ("0,0", "1,0"), ("0.00", "1.00"), ("FALSCH", "WAHR")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "trials.csv"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spreadsheet(path)

    return read


@given(
    rows=st.lists(st.tuples(st.sampled_from(["café €", 'a;b,"c"', "7"]), st.booleans()), min_size=1, max_size=8),
    words=st.sampled_from(WORDS),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    separator=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(["", "sep={}\r\n", "Trials, by day\n\n"]),
    order=st.permutations(range(4)),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_way_of_saving_reads_alike(read, rows, words, encoding, separator, newline, preamble, order, quoting):
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    lines = [[name, words[succeeded], "pour", f"two{newline}lines"] for name, succeeded in rows]
    for line in [" Policy", "SUCCESS ", "Task", "Notes"], [""] * 4, *lines, [""] * 4:
        writer.writerow([*(line[n] for n in order), "", ""])
    entries = read((preamble.format(separator) + text.getvalue()).encode(encoding))
    expected = {name: [succeeded for other, succeeded in rows if other == name] for name, _ in rows}
    assert {each.name: each.cases["", "pour"].succeeded for each in entries} == expected


@given(st.lists(st.sampled_from([bytes([each]) for each in b',;"\n\r\x00\x81a1 '] + [b"a,1,2\n", b"a,0,"])))
def test_damage_gives_trials_or_a_short_message(read, pieces):
    try:
        result = read(b"policy,success,stage\n" + b"".join(pieces))
    except LbmError as error:
        result = "trials.csv" in str(error) and "\n" not in str(error)
    assert result


def test_names_that_differ_only_in_case_are_one(tmp_path):
    rows = "old,Fold,Ramen,A,1\nOLD,fold,ramen,b,0\nCafé,FOLD,RAMEN,a,1\nCAFE\u0301,fold,ramen,B,1\n"
    (tmp_path / "trials.csv").write_text(f"policy,task,robot,start,success\n{rows}", "utf-8")
    (tmp_path / "sim.json").write_text(
        '{"results": [{"embodiment": "ramen", "task": "fold", "episodes": 2, "successes": 1}]}'
    )
    entries, warnings = read_entries([tmp_path / "trials.csv", tmp_path / "sim.json"])
    assert {each.name: list(each.cases) for each in entries} == {
        name: [("Ramen", "Fold")] for name in ("old", "Café", "sim")
    }
    old, new, _ = (each.cases["Ramen", "Fold"] for each in entries)
    assert (old.succeeded, len(old.shared_starts(new))) == ([True, False], 2)
    assert "policy: names that differ only in case count as one, such as 'old' and 'OLD'." in warnings


def test_starts_and_stages(read):
    first, second = read("policy,success,embodiment,scene,seed,stage\na,1,x,s,1,\na,0,x,s,2,1\nb,0,x,s,2.0,2\nb,0,x")
    ours, theirs = first.cases["x", ""], second.cases["x", ""]
    assert ours.shared_starts(theirs) == [("2", "s")]
    assert (ours.stages, theirs.stages) == ({"stage 1": 2, "stage 2": 1}, {"stage 1": 1, "stage 2": 1})
    (named,) = read("policy,success,stage\na,0,grasp\na,0,grasp\na,1,place")
    assert named.cases["", ""].stages == {"ended at grasp": 2, "ended at place": 1}


MISTAKES = {
    "line 1: policy: no column": "",
    "line 2: success: no column": "\npolicy;result\na;1",
    "has no trials": "policy,success\n,\n",
    "line 4: success: '0.5' is not an outcome. Write 1 or 0": 'policy,success,notes\na,1,"x\ny"\na,0.5',
    "line 2: success: the cell is empty": "policy,success\na",
    "line 3: policy: the cell is empty": "policy,success\na,1\n,1",
    "line 2: more cells than the header": "policy,success\na,1,0",
    "line 2: not valid CSV": 'policy,success,notes\na,1,"open\nb,0,',
    "line 1: embodiment: two columns": "policy,success,robot,embodiment\na,1,x,y",
    "line 2: policy: longer than 80": f"policy,success\n{'a' * 81},1",
    "line 2: stage: give how many": "policy,success,stage\na,1,1000000000",
    "line 32: stage: more than 30 names": "policy,success,stage\n" + "".join(f"a,1,s{n}\n" for n in range(40)),
    "save it as CSV UTF-8": b"PK\x03\x04\x14\x00\x06\x00",
    "limit of 8 MiB": bytes(MAX_BYTES + 1),
    "limit of 50000 trials": "policy,success\n" + "a,1\n" * (MAX_TRIALS + 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_place(read, message):
    with pytest.raises(LbmError, match=rf"trials\.csv.*{message}"):
        read(MISTAKES[message])
