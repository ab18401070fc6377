import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest

from lbm_jax.cli.main import main
from lbm_jax.evaluation.log import LOG_FILE, Case, Log, Protocol, Rollout
from lbm_jax.tools.compare import report
from lbm_jax.tools.compare.inputs import read_entries

GOOD, BAD = "1" * 19 + "0", "1" * 2 + "0" * 18
MP4 = b"\0\0\0\x18ftypisom"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(folder, policy, outcomes, *, tasks=("stack",), embodiment="atlas", **protocol):
    folder = Path(folder)
    (folder / "videos").mkdir(parents=True)
    rollouts = [
        Rollout(
            episode=n,
            goal="red",
            prompts=("stack <i>it",),
            succeeded=each == "1",
            stages=1 + int(each),
            failure=None if each == "1" else "dropped",
            seconds=1,
            followed=each == "1",
            moved_original=True,
            video=f"videos/{each}.mp4" if n == outcomes.index(each) else None,
        )
        for n, each in enumerate(outcomes)
    ]
    for each in "01":
        (folder / f"videos/{each}.mp4").write_bytes(MP4 + f"{policy}{each}".encode())
    shared = {"embodiment": embodiment, "stand_in": "atlas", "stages": ("grasp", "place"), "rollouts": rollouts}
    log = Log(policy=policy, protocol=Protocol(**protocol), cases=[Case(task=task, **shared) for task in tasks])
    (folder / LOG_FILE).write_text(log.model_dump_json())
    return folder


def write_counts(path, successes, **more):
    result = {"embodiment": "atlas", "task": "stack", "episodes": 20, "successes": successes, "seconds": None}
    Path(path).write_text(json.dumps({"results": [result], **more}))


@pytest.fixture
def compare(capsys, monkeypatch):
    monkeypatch.setattr(report, "violin_plot", lambda *_: b"")  # For speed. One test draws them.

    def compare(arguments):
        assert main(["compare", *arguments.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return compare


def test_logs_are_paired_and_pooled_and_the_page_holds_their_videos(compare):
    write_log("a", "runs/new", GOOD, tasks=("stack", "sort", "extra"))
    write_log("run/evals/20250101-000000", "runs/stale", GOOD)
    newest = write_log("run/evals/20250102-000000", "runs/old/policy", BAD, tasks=("stack", "sort"), embodiment="mine")
    found = compare("run a/eval.json")
    assert [(each["name"], each["source"]) for each in found["policies"]] == [("old", str(newest)), ("new", "a")]
    stack, _, extra, pooled = found["results"]
    assert [(each["policy"], each["letters"]) for each in stack["rates"]] == [("new", "a"), ("old", "b")]
    (test,) = stack["comparisons"]
    assert (test["test"], test["better"], test["p_value"]) == ("paired", "new", pytest.approx(2 / 2**17))
    assert test["adjusted_p_value"] == pytest.approx(2 * test["p_value"])
    assert (extra["comparisons"], pooled["pooled"], pooled["rates"][0]["episodes"]) == ([], True, 40)
    assert found["warnings"] == ["atlas, extra: no trials of old have this robot and task, so it is not pooled."]
    page = Path(found["report"]).read_text()
    assert all(base64.b64encode(MP4 + each).decode() in page for each in (b"runs/new0", b"runs/new1"))
    assert all(each in page for each in ("media-src data:", 'dropped<td class="number">18/20', "stack &lt;i&gt;it"))
    assert 'place<td class="number">19/20' in page


def test_other_protocols_and_spare_rollouts_are_told(compare):
    write_log("a", "p", GOOD)
    write_log("b", "p", BAD, seed=1)
    write_log("c", "p", BAD[:15], shift=("light",))
    found = compare("a b c --sequential 20")
    assert [each["name"] for each in found["policies"]] == ["p", "p (seed 1)", "p (shift light)"]
    tests = [(each["test"], each["decision"], each["unused"]) for each in found["results"][0]["comparisons"]]
    assert tests == [("unpaired", "stop", 0), ("paired", "stop", 5), ("unpaired", "go_on", 5)]
    assert "differ in seed, shift" in found["warnings"][0]
    assert "5 in p vs p (shift light)" in found["warnings"][1]


def test_names_come_from_folders_where_nothing_else_differs():
    paths = [
        write_log(folder, policy, "1") for folder, policy in (("x/e", "p"), ("y/e", "p"), ("z", "q/r"), ("w", "s/r"))
    ]
    assert [each.name for each in read_entries(paths)[0]] == ["p (x/e)", "p (y/e)", "q/r", "s/r"]


def test_saved_json_leads_to_its_log_only_where_they_agree():
    log = str(write_log("log", "p", GOOD).resolve())
    write_counts("same.json", 19, log=log)
    write_counts("other.json", 18, log=log)
    write_counts("gone.json", 19, log=f"{log}-gone")
    write_counts("old.txt", 3)
    entries, warnings = read_entries(list(map(Path, ["same.json", "other.json", "gone.json", "old.txt"])))
    read = [(each.name, each.kind, sum(each.cases["atlas", "stack"].succeeded)) for each in entries]
    assert read == [("p", "log", 19), ("other", "counts", 18), ("gone", "counts", 19), ("old", "counts", 3)]
    assert len(warnings) == 3


def test_videos_that_are_links_or_too_large_are_left_out(compare, monkeypatch):
    monkeypatch.setattr(report, "MAX_VIDEO_BYTES", 30)
    Path("private.mp4").write_bytes(MP4)
    for name in "ab":
        write_log(name, name, GOOD)
    Path("a/videos/1.mp4").unlink()
    Path("a/videos/1.mp4").symlink_to("../../private.mp4")
    link, large = compare("a b")["warnings"]
    assert ("a/videos/1.mp4" in link, "b/videos/0.mp4" in large) == (True, True)
    assert Path("compare.html").read_text().count("<video") == 2


@pytest.mark.parametrize(("flags", "better"), [("", "a"), ("--alpha 0.01", None)])
def test_alpha_decides(compare, flags, better):
    Path("t.csv").write_text("policy,success\n" + "a,1\nb,0\n" * 4)
    assert compare(f"t.csv {flags}")["results"][0]["comparisons"][0]["better"] == better


def test_sorted_rows_are_noticed_by_the_sequential_test(compare):
    Path("t.csv").write_text("policy,success\n" + "a,1\n" * 10 + "a,0\n" * 10 + "b,1\nb,0\n" * 10)
    (warning,) = compare("t.csv --sequential 20")["warnings"]
    assert "the rows of a look sorted" in warning


def test_rows_wait_for_their_start_so_that_no_stop_is_taken_back(capsys):
    Path("t.csv").write_text("policy,start,success\n" + "".join(f"a,{n},1\nb,{n + 50},0\n" for n in range(20)))
    assert main(["compare", "t.csv", "--sequential=20", "--json"]) == 0
    (test,) = json.loads(capsys.readouterr().out)["results"][0]["comparisons"]
    assert (test["decision"], test["after"], test["unused"]) == ("go_on", 0, 40)


def test_a_spreadsheet_needs_no_jax_and_its_text_stays_text():
    rows = "".join(f"$\\oops{{$ <script>;1;{n}\nold\x1b;0;{n}\n" for n in range(12))
    Path("t.csv").write_text(f"policy;success;seed\n{rows}")
    code = "import sys, lbm_jax.cli.main as m; m.main(sys.argv[1:]); assert not {'jax', 'mujoco'} & set(sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code, "compare", "t.csv", "--sequential", "50"], text=True)
    assert "vs old?  paired  stop: $\\oops{$ <script> is better, after 9 trials of each" in out
    page = Path("compare.html").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, "base64,iVBOR" in page) == (False, True, True)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("missing", "Name a log"),
        ("log/videos", "Name the folder that `lbm eval` printed"),
        ("log log/eval.json", "given twice"),
        ("log counts.json --sequential 20", "counts.json has only counts"),
        ("wrong.json", "wrong.json: results.0: it has more successes"),
        ("many.csv", "limit of 20"),
        ("tasks.csv", "limit of 100"),
        ("log --out many.csv", "ends in .html"),
    ],
)
def test_a_mistake_gives_one_line_and_no_report(capsys, arguments, remedy):
    write_log("log", "p", GOOD)
    write_counts("counts.json", 3)
    write_counts("wrong.json", 21)
    Path("many.csv").write_text("policy,success\n" + "".join(f"{n},1\n" for n in range(21)))
    Path("tasks.csv").write_text("policy,success,task\n" + "".join(f"a,1,{n}\n" for n in range(101)))
    assert main(["compare", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), Path("compare.html").exists()) == ("", 1, False)
    assert remedy in err
