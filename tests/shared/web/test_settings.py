import sys

import httpx
import jwt
import psutil
import pytest

from shared.settings import SettingsError
from shared.testing.waiting import until
from tests.shared.web.conftest import listens
from tests.shared.web.kiosk import KIOSK
from tests.shared.web.kiosk.main import KioskSettings
from tests.support import orderflow, run

SECRET = "hunter2-" * 4
GOOD = {
    "KIOSK_DATABASE_URL": "postgres://u:hunter2%40x@127.0.0.1:1/kiosk?sslmode=require",
    "KIOSK_BROKER_URL": "amqp://u:hunter2@127.0.0.1:1/a%2Fb, amqps://u:hunter2@127.0.0.1:2/",
    "KIOSK_JWT_SECRET": SECRET,
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in GOOD:
        monkeypatch.delenv(name, raising=False)

    def from_file(settings, line="{}={}\n", start="", encoding="utf-8"):
        text = start + "".join(line.format(*pair) for pair in settings.items())
        (tmp_path / ".env").write_bytes(text.encode(encoding))
        return KioskSettings.load(KIOSK)

    return from_file


@pytest.mark.parametrize(
    ("line", "start"),
    [("{}={}\r\n", "\ufeff"), ('export {} = " {} "\n\n', "# mine\n"), ("{}={}  # why\n", "OTHER=1\n")],
)
def test_env_file_as_people_save_it_gives_the_same_settings(load, line, start):
    clean = load(GOOD)
    assert [url.port for url in clean.broker_urls] == [1, 2]
    assert load(GOOD | {"KIOSK_RELAY_MODE": "Poll"}, line, start) == clean


def test_env_file_in_utf_16_is_named_as_the_cause(load):
    with pytest.raises(SettingsError, match="UTF-8"):
        load(GOOD, encoding="utf-16")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", ""),
        ("DATABASE_URL", "mysql://u:hunter2@db/x"),
        ("DATABASE_URL", "postgres://u:a@hunter2@db/x"),
        ("DATABASE_URL", "postgres://u:hunter2/x@db/x"),
        ("DATABASE_URL", "postgres://u:hunter2%zz@db/x"),
        ("DATABASE_URL", "postgres://u:hunter2@db/x?connect_timeout=soon"),
        ("BROKER_URL", "http://u:hunter2@mq/"),
        ("BROKER_URL", "amqp://u:hunter2/x@mq/"),
        ("JWT_SECRET", "hunter2"),
        ("JWT_SECRET", ""),
        ("JWKS_URL", "https://issuer.example/keys"),
        ("RELAY_MODE", "hunter2"),
        ("RELAY_LEASE_SECONDS", "1"),
        ("RETENTION_SECONDS", "nan"),
        ("DATABASE_URL", "postgres://u:a/b?hunter2=c@db/x"),
        ("CORS_ORIGINS", "*"),
        ("CORS_ORIGINS", "https://*.hunter2.example"),
        ("CORS_ORIGINS", "hunter2.example"),
        ("CORS_ORIGINS", "https://shop.example/hunter2"),
        ("CONSOLE_PEERS", "https://u:hunter2@peer.example"),
        ("CONSOLE_PEERS", "https://peer.example/?hunter2"),
        ("JWT_SCOPE_CLAIMS", ","),
        ("TILL_KEY", "hunter2"),
        ("PRICES", "hunter2"),
    ],
)
def test_wrong_setting_is_named_and_its_value_is_not_shown(load, name, value):
    with pytest.raises(SettingsError, match=f"KIOSK_{name}") as raised:
        load(GOOD | {f"KIOSK_{name}": value})
    assert "hunter2" not in str(raised.value)


def test_option_that_libpq_does_not_know_is_named(load):
    with pytest.raises(SettingsError, match="KIOSK_DATABASE_URL: has the option `pgbouncer`") as raised:
        load(GOOD | {"KIOSK_DATABASE_URL": "postgres://u.ref:hunter2@db:6543/x?sslmode=require&pgbouncer=true"})
    assert "password" not in str(raised.value)


def test_lists_are_read_as_people_write_them(load):
    origins = "HTTPS://Shop.Example:443/ , http://localhost:3000,http://[::1]:81,https://bücher.example,"
    settings = load(
        GOOD | {"KIOSK_CORS_ORIGINS": origins, "KIOSK_CONSOLE_PEERS": "http://a_b/api/", "KIOSK_WARES": "a"}
    )
    as_sent = ("https://shop.example", "http://localhost:3000", "http://[::1]:81", "https://xn--bcher-kva.example")
    assert (settings.cors_origins, settings.console_peers, settings.wares) == (as_sent, ("http://a_b/api",), ("a",))


def test_services_own_check_of_several_settings_gives_one_line(load):
    with pytest.raises(SettingsError, match=r"^KIOSK_\*: each price needs its ware$"):
        load(GOOD | {"KIOSK_PRICES": '{"tea": 1}'})


def test_key_set_url_with_a_password_is_refused_before_an_error_can_quote_it(load):
    provider = {"KIOSK_JWT_SECRET": "", "KIOSK_JWT_ISSUER": "me", "KIOSK_JWKS_URL": "https://u:hunter2@id.example/"}
    with pytest.raises(SettingsError, match="KIOSK_JWKS_URL: must not hold a user or password"):
        load(GOOD | provider)


def test_key_set_without_the_claim_that_grants_scopes_stops_start_up_with_one_line(tmp_path):
    provider = {"KIOSK_JWT_SECRET": "", "KIOSK_JWT_ISSUER": "me", "KIOSK_JWKS_URL": "http://127.0.0.1:1/keys"}
    done = orderflow("serve", "kiosk", cwd=tmp_path, env=GOOD | provider)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("error: KIOSK_JWT_SCOPE_CLAIMS: required with KIOSK_JWKS_URL")
    assert "roles or groups" in done.stderr


def test_start_up_stops_with_one_line_for_the_services_own_setting(tmp_path):
    env = GOOD | {"KIOSK_TILL_KEY": "hunter2"}
    done = orderflow("serve", "kiosk", cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("error: KIOSK_TILL_KEY: ")
    done = run(
        sys.executable,
        "-m",
        "uvicorn",
        "tests.shared.web.kiosk.main:app",
        "--port=0",
        cwd=tmp_path,
        env=env,
        check=False,
    )
    assert done.returncode
    assert "KIOSK_TILL_KEY: " in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("option", "variables"), [(["--workers", "2"], {}), ([], {"WEB_CONCURRENCY": "2"})])
def test_several_uvicorn_workers_are_refused_with_the_reason(launch, option, variables):
    # By default uvicorn replaces a worker that has not started in five seconds, again and again.
    # It waits as long for one that is just exiting, so this must stay well below the wait for its end.
    patient = "--timeout-worker-healthcheck=20"
    process, _ = launch("uvicorn", "tests.shared.web.kiosk.main:app", *option, patient, **variables)
    until("uvicorn to give up", lambda: not process.running, 240)
    assert "counters of their own" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("command", ["serve", "relay"])
def test_commands_run_one_process_whatever_the_platform_asks_for(launch, command):
    process, port = launch("orderflow", command, "kiosk", WEB_CONCURRENCY="2")
    process.wait_until("the port", lambda: listens(port))
    assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
    assert not psutil.Process(process.pid).children()


def test_token_needs_only_the_secret(tmp_path):
    done = orderflow("token", "kiosk", "--sub=顧客", "--scope=a b", cwd=tmp_path, env={"KIOSK_JWT_SECRET": SECRET})
    claims = jwt.decode(done.stdout.strip(), SECRET, ["HS256"], audience="orderflow")
    assert (claims["sub"], claims["scope"]) == ("顧客", "a b")


def test_refused_passwords_do_not_reach_the_log(system):
    servers = system.servers
    [kiosk] = system.start(
        "kiosk",
        database_url=servers.database_url(KIOSK).replace(servers.postgres.password, "hunter2"),
        broker_url=servers.broker.url().replace(servers.broker.password, "hunter2"),
    )
    kiosk.wait_until("both", lambda: {"relay", "retention"} <= {each["task"] for each in kiosk.logged("interrupted")})
    assert "hunter2" not in kiosk.http.get("/ops/status").text + kiosk.log.read_text()
    kiosk.kill()
