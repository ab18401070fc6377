import os
import subprocess

import pytest

ARGUMENTS = ["tiny", "--workdir", "a b/$(touch x); *"]


@pytest.mark.parametrize(("statuses", "calls", "final"), [("1 137 0", 3, 0), ("2 0", 1, 2), ("1 1 1 1 1 0", 4, 1)])
def test_the_local_launcher_restarts_after_crashes_only(tmp_path, pytestconfig, statuses, calls, final):
    """A stand-in for `lbm` logs its arguments, and exits with each status in turn."""
    script = f'#!/bin/bash\nprintf "%s|" "$@" >> log; echo >> log\ns=(- {statuses}); exit ${{s[$(wc -l < log)]}}\n'
    (tmp_path / "lbm").write_text(script)
    (tmp_path / "lbm").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([pytestconfig.rootpath / "launch/local.sh", *ARGUMENTS], cwd=tmp_path, env=environment)
    assert result.returncode == final
    assert (tmp_path / "log").read_text().splitlines() == ["|".join(["train", *ARGUMENTS, ""])] * calls
