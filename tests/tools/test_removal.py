"""`orderflow remove-example` leaves nothing dead. test_forking.py runs what it leaves."""

import json
import re
import tomllib

import pytest
import yaml

from orderflow.shop.drills.catalogue import all_drills
from orderflow.shop.removal import PATHS
from shared.testing.binaries import fetch
from tests.support import ROOT
from tests.test_dependencies import imported, names
from tests.tools.fork import Fork, only_in_the_original

pytestmark = only_in_the_original

# What is run or loaded by its name, and never imported.
NOT_IMPORTED = {
    "asyncpg",
    "fastapi-swagger",
    "httpx2",
    "import-linter",
    "mypy",
    "pytest-xdist",
    "ruff",
    "types-psutil",
    "tzdata",
    "uv",
}
EXAMPLE = r"\b(orders|warehouse|ORDERS|WAREHOUSE)(\b|_)"


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    """A project that had a service of its own before it removed the example."""
    fork = Fork(tmp_path_factory.mktemp("removal"))
    fork.run_line("orderflow new-service ledger --subscribes-to invoice")
    (fork.root / "tests/system/mine.txt").write_text("not committed")
    fork.saved = fork.remove_example()
    return fork


def texts(root):
    """Apart from the changelog, which tells of the past."""
    paths = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    paths = (path for path in paths if path.suffix != ".png" and path.name != "CHANGELOG.md")
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def assert_absent(pattern, files):
    lines = [
        f"{name}: {line}" for name, text in files.items() for line in text.splitlines() if re.search(pattern, line)
    ]
    assert not lines, "\n".join(["reword these, or move them to a folder of the example:", *lines])


def dead_links(root):
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}

    pages = [*root.glob("*.md"), *root.glob("[!.]*/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert links
    return [
        f"{page.name}: {name}#{anchor}"
        for page, name, anchor in links
        if not (target := page.parent / (name or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]


def test_no_link_is_dead_with_or_without_the_example(left):
    assert dead_links(ROOT) == []
    assert dead_links(left.root) == []
    # The command would leave only the words of such a link, in a sentence that leads nowhere.
    pages = {name: (ROOT / name).read_text() for name in texts(left.root) if name.endswith(".md")}
    del pages["README.md"]
    targets = "|".join(re.escape(path.removeprefix("docs/")) for path in PATHS)
    assert_absent(rf"\]\((\.\./|docs/)?({targets})", pages)


def test_every_command_and_target_that_is_named_exists(left):
    files = texts(left.root)
    commands = re.findall(r"(?m)^\W (\w[\w-]*)  ", left.run_line("orderflow --help").stdout)
    targets = re.findall(r"(?m)^([\w./-]+):(?!=)", files["Makefile"])
    assert ("serve" in commands, "run" in targets) == (True, True)
    start = r"(`|^ *|bin/|\$\(|run: |\)/)"
    assert_absent(rf"{start}orderflow (?!({'|'.join(commands)})\b)[a-z]", files)
    assert_absent(rf"(`|^|run: )make (?!({'|'.join(targets)})(?![\w-]))[a-z.][\w./-]*( *$|`| +#| +[A-Z]+=)", files)
    assert set(" ".join(re.findall(r"\.PHONY: (.*)", files["Makefile"])).split()) <= set(targets)


def test_nothing_speaks_of_what_has_gone(left):
    files = texts(left.root)
    assert_absent(r"(<!--|#) /example", files)
    assert_absent("|".join(rf"(?<![\w/!]){re.escape(path)}\b" for path in PATHS), files)
    prose = {name: text for name, text in files.items() if not name.endswith(".py")}
    drills = "|".join(name for name in all_drills() if "-" in name)
    assert_absent(rf"(?i)\b(drills?|benchmark|the audit)\b|`({drills})`|,peers]", prose)


def test_no_step_and_no_deployment_names_a_service_that_has_gone(left):
    files = texts(left.root)
    steps = {name: "".join(re.findall(r"(?s)```sh.*?```", text)) for name, text in files.items()}
    whole = r"docs/runbook.md|docker-compose.yml|pyproject.toml|\.github/.*|deploy/(?!.*\.test\.).*|shared/contracts/.*"
    assert_absent(EXAMPLE, steps | {name: text for name, text in files.items() if re.fullmatch(whole, name)})


def test_every_dependency_is_used_and_every_pin_is_needed(left):
    project = tomllib.loads((left.root / "pyproject.toml").read_text())["project"]
    declared = names(sum(project["optional-dependencies"].values(), project["dependencies"]))
    used = {name for path in left.root.rglob("*.py") for providers in imported(path).values() for name in providers}
    assert declared - used == NOT_IMPORTED
    pins = names((left.root / "requirements.lock").read_text().splitlines())
    assert declared | {"anyio", "greenlet", "psycopg-binary"} <= pins
    assert not pins & {"faststream", "fast-depends", "schemathesis", "trustme", "standardwebhooks"}


@pytest.mark.slow
def test_own_service_can_still_be_deployed_and_so_can_the_next(left, tmp_path):
    fork, tools = Fork(tmp_path, left.root), fetch("deploy-tools", "docker-compose", "kubernetes-client") / "bin"
    fork.run_line("orderflow new-service mail")
    compose = json.loads(fork.run(tools / "docker-compose", "config", "--format=json").stdout)["services"]
    assert compose.keys() == {"postgres", "rabbitmq", "ledger", "ledger-migrate", "mail", "mail-migrate"}
    assert compose["ledger"]["environment"]["LEDGER_CONSOLE_PEERS"] == "http://mail:8000"
    built = list(yaml.safe_load_all(fork.run(tools / "kubectl", "kustomize", "deploy/kubernetes").stdout))
    assert [each["metadata"]["name"] for each in built if each["kind"] == "Deployment"] == ["ledger-api", "mail-api"]
    assert [each["data"] for each in built if each["kind"] == "ConfigMap"] == [
        {"LEDGER_CONSOLE_PEERS": "http://mail-api", "MAIL_CONSOLE_PEERS": "http://ledger-api"}
    ]
    [scrape] = yaml.safe_load((fork.root / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert [each["targets"] for each in scrape["static_configs"]] == [["ledger:8000"], ["mail:8000"]]


def test_readme_becomes_a_short_one_unless_it_is_the_users_own(left, tmp_path):
    assert "shop" in (left.saved / "README.md").read_text()
    assert "shop" not in (left.root / "README.md").read_text()
    fork = Fork(tmp_path)
    (fork.root / "README.md").write_text("# Ours")
    fork.remove_example()
    assert (fork.root / "README.md").read_text() == "# Ours"


def test_deleted_files_can_be_had_back_and_a_second_run_does_nothing(left):
    assert (left.saved / "tests/system/mine.txt").read_text() == "not committed"
    before = left.files()
    assert "No such command" in left.orderflow("remove-example").stderr
    assert left.files() == before


@pytest.mark.slow
def test_it_refuses_and_changes_nothing_while_the_example_is_needed(tmp_path):
    fork = Fork(tmp_path)

    def refusal():
        before, done = fork.files(), fork.orderflow("remove-example")
        assert (done.returncode, fork.files() == before) == (1, True)
        [line] = done.stderr.splitlines()
        return line

    (fork.root / "report.py").write_text("def report():\n    from shared.contracts import reservations\n")
    assert "report.py imports shared.contracts.reservations" in refusal()
    fork.run_line("orderflow new-service ledger --subscribes-to order")
    assert "ledger subscribes to the example's order" in refusal()
