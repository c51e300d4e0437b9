import sys

import jwt
import pytest

from shared.contracts.services import SERVICES
from shared.settings import Settings, SettingsError
from tests.support import orderflow, run

SECRET = "hunter2-" * 4
GOOD = {
    "ORDERS_DATABASE_URL": "postgres://u:hunter2%40x@127.0.0.1:1/orders?sslmode=require",
    "ORDERS_BROKER_URL": "amqp://u:hunter2@127.0.0.1:1/a%2Fb, amqps://u:hunter2@127.0.0.1:2/",
    "ORDERS_JWT_SECRET": SECRET,
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in GOOD:
        monkeypatch.delenv(name, raising=False)

    def from_file(settings, line="{}={}\n", start="", encoding="utf-8"):
        text = start + "".join(line.format(*pair) for pair in settings.items())
        (tmp_path / ".env").write_bytes(text.encode(encoding))
        return Settings.load(SERVICES["orders"])

    return from_file


@pytest.mark.parametrize(
    ("line", "start"),
    [("{}={}\r\n", "\ufeff"), ('export {} = " {} "\n\n', "# mine\n"), ("{}={}  # why\n", "OTHER=1\n")],
)
def test_env_file_as_people_save_it_gives_the_same_settings(load, line, start):
    clean = load(GOOD)
    assert [url.port for url in clean.broker_urls] == [1, 2]
    assert load(GOOD | {"ORDERS_RELAY_MODE": "Poll"}, line, start) == clean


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
    ],
)
def test_wrong_setting_is_named_and_its_value_is_not_shown(load, name, value):
    with pytest.raises(SettingsError, match=f"ORDERS_{name}") as raised:
        load(GOOD | {f"ORDERS_{name}": value})
    assert "hunter2" not in str(raised.value)


def test_key_set_url_with_a_password_is_refused_before_an_error_can_quote_it(load):
    provider = {"ORDERS_JWT_SECRET": "", "ORDERS_JWT_ISSUER": "me", "ORDERS_JWKS_URL": "https://u:hunter2@id.example/"}
    with pytest.raises(SettingsError, match="ORDERS_JWKS_URL: must not hold a user or password"):
        load(GOOD | provider)


def test_start_up_stops_with_one_line(tmp_path):
    env = GOOD | {"ORDERS_JWT_SECRET": "hunter2"}
    done = orderflow("serve", "orders", cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr) == (2, "error: ORDERS_JWT_SECRET: must be 32 bytes or more\n")
    done = run(
        sys.executable, "-m", "uvicorn", "order_service.main:app", "--port=0", cwd=tmp_path, env=env, check=False
    )
    assert done.returncode
    assert "ORDERS_JWT_SECRET: must be" in done.stderr
    assert "Traceback" not in done.stderr


def test_token_needs_only_the_secret(tmp_path):
    done = orderflow("token", "orders", "--sub=顧客", "--scope=a b", cwd=tmp_path, env={"ORDERS_JWT_SECRET": SECRET})
    claims = jwt.decode(done.stdout.strip(), SECRET, ["HS256"], audience="orderflow")
    assert (claims["sub"], claims["scope"]) == ("顧客", "a b")


def test_refused_passwords_do_not_reach_the_log(deployment):
    servers = deployment.servers
    [orders] = deployment.start(
        "orders",
        database_url=servers.database_url(SERVICES["orders"]).replace(servers.postgres.password, "hunter2"),
        broker_url=servers.broker.url().replace(servers.broker.password, "hunter2"),
    )
    orders.wait_until("both", lambda: {"relay", "retention"} <= {each["task"] for each in orders.logged("interrupted")})
    assert "hunter2" not in orders.http.get("/ops/status").text + orders.log.read_text()
