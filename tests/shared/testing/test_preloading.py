"""A process that the tests fork must be as good as one that was started from nothing."""

import json
import signal
import sys

import pytest

from shared.testing.processes import Process
from tests.support import orderflow

PROGRAM = """
import json, os, signal, sys
ours = [name for name in sys.modules if name.partition(".")[0] in ("orderflow", "tests")]
seen = [sys.argv[1:], os.getenv("COLOUR"), os.getenv("PATH"), os.getcwd(), sys.stdin.read(), ours]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(json.dumps([*seen, os.getsid(0) == os.getpid()]), flush=True)
signal.pause()
"""


@pytest.mark.parametrize("preloads", [False, True])
@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 7), (signal.SIGKILL, -9)])
def test_process_has_its_own_surroundings_and_exit_code(tmp_path, request, preloads, ending, code):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/program.py").write_text(PROGRAM)
    env = {"COLOUR": "red", "PYTHONPATH": str(tmp_path / "code")}
    process = Process([sys.executable, "-m", "program", "a b"], tmp_path / "log", env)
    process.preloads = preloads
    request.addfinalizer(process.kill)
    process.spawn()
    process.wait_until("its report", lambda: process.log.read_text().endswith("\n"))
    assert json.loads(process.log.read_text()) == [["a b"], "red", None, str(tmp_path), "", [], True]
    assert process.stop(how=ending) == code


def test_replica_of_another_checkout_runs_its_own_shared(tmp_path):
    for package in ("orderflow", "shared"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("")
    (tmp_path / "orderflow/__main__.py").write_text("import shared; print(shared.__file__)")
    done = orderflow("serve", cwd=tmp_path / "shared", env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout == f"{tmp_path}/shared/__init__.py\n"
