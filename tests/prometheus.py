"""A real Prometheus, with the project's configuration and rules."""

from contextlib import contextmanager

import httpx
import yaml

from shared.testing.binaries import system_program
from shared.testing.ports import LOOPBACK, free_port, is_listening
from shared.testing.processes import Process
from tests.support import ROOT

RULES = ROOT / "deploy/prometheus"


class Prometheus:
    def __init__(self, http):
        self._http = http

    def query(self, expression):
        """Each series' labels and value. Nothing while the server is starting."""
        response = self._http.get("/api/v1/query", params={"query": expression})
        assert response.status_code in (200, 503), response.text
        series = response.json()["data"]["result"] if response.is_success else []
        return [(each["metric"], float(each["value"][1])) for each in series]

    def firing(self):
        return {(labels["service"], labels["alertname"]) for labels, _ in self.query('ALERTS{alertstate="firing"}')}


@contextmanager
def scraping(folder, *replicas):
    config = yaml.safe_load((RULES / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(RULES / "alerts.yml")]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"{LOOPBACK}:{each.port}"], "labels": {"service": each.service.name}} for each in replicas
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (program, environment), port = system_program("prometheus", "prometheus"), free_port()
    options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={LOOPBACK}:{port}",
        # It would otherwise take five seconds to notice its targets.
        "--scrape.discovery-reload-interval=100ms",
    ]
    server = Process([program, *options], folder / "prometheus.log", environment)
    server.spawn()
    try:
        server.wait_until("Prometheus to listen", lambda: is_listening(port))
        with httpx.Client(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=30) as http:
            yield Prometheus(http)
    finally:
        server.kill()
