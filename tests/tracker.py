"""`orderflow`, after the docs' line for Sentry. All that Sentry would send goes to a file."""

import json
import logging
import os
import re
import runpy
import sys
from pathlib import Path

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

_DOCS = "\n".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
[DOCUMENTED] = set(re.findall(r"^sentry_sdk\.init\(.*?\)$(?=\n```)", _DOCS, re.MULTILINE | re.DOTALL))
# It lets Sentry collect bodies and variables, so it shows that the machinery's own reports have none to collect.
COLLECTING_ALL = "sentry_sdk.init(dsn=..., integrations=[LoggingIntegration(event_level=logging.ERROR)])"
LINES = {"documented": DOCUMENTED, "collecting all": COLLECTING_ALL}


class Tracked:
    """A replica that is run in this way."""

    def __init__(self, deployment, name, line="documented", **settings):
        self.replica = deployment.prepare(name, **settings)
        self._file = self.replica.log.with_suffix(".sentry")
        self.replica.env |= {"TRACKER_FILE": str(self._file), "TRACKER_LINE": LINES[line]}
        self.replica._command = [sys.executable, "-m", __name__, *self.replica._command[3:]]
        self.replica.start()

    def finish(self):
        """Stops it. Gives Sentry's events, and as text all that went to Sentry and to the log."""
        self.replica.stop()
        sent = self._file.read_text()
        events = [item for item in map(json.loads, sent.splitlines()) if "event_id" in item and "level" in item]
        return events, sent + self.replica.log.read_text()


def _start_sentry():
    class ToFile(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            with Path(os.environ["TRACKER_FILE"]).open("ab") as file:
                file.write(envelope.serialize())

    names = {"sentry_sdk": sentry_sdk, "LoggingIntegration": LoggingIntegration, "logging": logging, "ToFile": ToFile}
    exec(os.environ["TRACKER_LINE"].replace("dsn=...", "transport=ToFile()"), names)
    # Libraries say more at this level, and many applications ask for it.
    logging.root.setLevel(logging.INFO)


if __name__ == "__main__":
    _start_sentry()
    try:
        runpy.run_module("orderflow", run_name="__main__")
    finally:
        sentry_sdk.flush(60)
