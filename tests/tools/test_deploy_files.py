import kubernetes_validate
import pytest
import yaml

from shared.contracts.services import SERVICES
from tests.support import ROOT, run
from tests.tools.deploy_files import compose_services, copy_deploy_files, tool

KUBERNETES_VERSION = "1.37"
NAMES = {service.name for service in SERVICES.ours}


@pytest.fixture
def checkout(tmp_path):
    return copy_deploy_files(tmp_path)


@pytest.fixture(scope="module")
def manifests():
    built = yaml.safe_load_all(run(tool("kubectl"), "kustomize", "deploy/kubernetes", cwd=ROOT).stdout)
    return {(each["kind"], each["metadata"]["name"]): each for each in built}


def test_compose_file_holds_no_secret_and_publishes_on_loopback_only(checkout):
    services = compose_services(checkout).values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    settings = {name: value for service in services for name, value in service.get("environment", {}).items()}
    assert {value for name, value in settings.items() if "PASS" in name or "SECRET" in name} <= {"", None}


def test_secrets_are_generated_once_beside_the_users_own_settings(checkout):
    (checkout / ".env").write_text("RELAY_MODE=cdc\r\nexport RABBITMQ_PASSWORD=mine")
    contents = set()
    for _ in range(2):
        run("make", "compose", "COMPOSE=true", cwd=checkout)
        contents.add((checkout / ".env").read_text())
    [content] = contents
    values = dict(line.split("=") for line in content.splitlines())
    assert values["export RABBITMQ_PASSWORD"] == "mine"
    [signing_secret] = {value for name, value in values.items() if name.endswith("_JWT_SECRET")}
    distinct = [signing_secret, *(value for name, value in values.items() if not name.endswith("_JWT_SECRET"))]
    assert len(set(distinct)) == len(distinct) >= 6


def test_compose_passes_on_optional_settings_and_names_each_peer(checkout):
    (checkout / ".env").write_text("WAREHOUSE_RESERVATION_SECONDS=60")
    services = compose_services(checkout)
    assert services["warehouse"]["environment"]["WAREHOUSE_RESERVATION_SECONDS"] == "60"
    for name in NAMES:
        peers = services[name]["environment"][f"{name.upper()}_CONSOLE_PEERS"]
        assert set(peers.split(",")) == {f"http://{other}:8000" for other in NAMES - {name}}


def test_manifests_build_into_the_same_commands_as_compose(manifests, checkout):
    objects = {key: each.get("spec") for key, each in manifests.items()}
    services = compose_services(checkout)
    for name in NAMES:
        for key, twin in ((("Deployment", f"{name}-api"), name), (("Job", f"{name}-migrate"), f"{name}-migrate")):
            [container] = objects[key]["template"]["spec"]["containers"]
            assert container["args"] == services[twin]["command"]
            assert container["envFrom"][-1] == {"secretRef": {"name": f"{name}-settings"}}
            assert container["securityContext"]["runAsNonRoot"]
        pods = objects["Deployment", f"{name}-api"]["template"]["metadata"]["labels"]
        assert objects["Service", f"{name}-api"]["selector"] == pods
        assert objects["PodDisruptionBudget", f"{name}-api"]["selector"]["matchLabels"] == pods
        assert objects["Job", f"{name}-migrate"]["template"]["metadata"]["labels"] != pods


def test_manifests_name_each_peer(manifests):
    for name in NAMES:
        [container] = manifests["Deployment", f"{name}-api"]["spec"]["template"]["spec"]["containers"]
        settings = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        assert set(settings[f"{name.upper()}_CONSOLE_PEERS"].split(",")) == {
            f"http://{other}-api" for other in NAMES - {name}
        }
        assert [port["port"] for port in manifests["Service", f"{name}-api"]["spec"]["ports"]] == [80]


def test_manifests_fit_the_schemas_of_kubernetes(manifests):
    for each in manifests.values():
        kubernetes_validate.validate(each, KUBERNETES_VERSION, strict=True)


def test_failed_migration_keeps_its_pod_until_the_documented_command_deletes_it(manifests):
    for name in NAMES:
        job = manifests["Job", f"{name}-migrate"]
        assert job["spec"]["template"]["spec"]["restartPolicy"] == "Never"
        assert "ttlSecondsAfterFinished" not in job["spec"]
        assert f"delete job -l app={job['metadata']['labels']['app']}\n" in (ROOT / "docs/deploying.md").read_text()
