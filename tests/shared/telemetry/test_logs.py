import json
import sys

from tests.support import ROOT, run

APPLICATION = """
import logging, sys
from shared.telemetry import json_logs

logging.getLogger().addHandler(logging.StreamHandler(sys.stderr))
json_logs.configure("first", "info")
json_logs.configure("second", "info")
logging.getLogger("library").info("left out")
logging.getLogger("library").warning("hello")
"""


def test_applications_handler_stays_and_configuring_twice_doubles_no_line():
    done = run(sys.executable, "-c", APPLICATION, cwd=ROOT)
    assert done.stderr == "hello\n"
    [line] = map(json.loads, done.stdout.splitlines())
    assert (line["event"], line["service"]) == ("hello", "second")


REPEATED_ERRORS = """
from shared.telemetry import json_logs
from shared.telemetry.logs import log

json_logs.configure("service", "info")
for error in (KeyError(1), KeyError(2), ValueError(3)):
    try:
        raise error
    except Exception:
        log.error("job retrying", error, job_id="j")
"""


def test_repeated_cause_has_a_line_each_time_and_its_traceback_once():
    lines = list(map(json.loads, run(sys.executable, "-c", REPEATED_ERRORS, cwd=ROOT).stdout.splitlines()))
    assert [(line["level"], line["job_id"], line["error"], "traceback" in line) for line in lines] == [
        ("error", "j", "KeyError: 1", True),
        ("error", "j", "KeyError: 2", False),
        ("error", "j", "ValueError: 3", True),
    ]
