import gzip
import json
import sys
from pathlib import Path

import jsonschema
import pytest

from shared.testing.waiting import until
from tests.support import ROOT, run
from tests.system.api.conftest import basket

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.fixture(params=["orders", "warehouse"])
def service(request):
    return request.getfixturevalue(request.param)


def test_asyncapi_document_fits_the_official_schema_and_the_real_events(service, orders, new_sku):
    official = json.loads(gzip.decompress((ROOT / "tests/system/api/data/asyncapi-3.0.0.schema.json.gz").read_bytes()))
    document = service.get("/asyncapi.json")
    validator = jsonschema.Draft7Validator(official)
    validator.validate(document)
    assert not validator.is_valid(document | {"operations": {"x": {"action": "publish"}}})

    sent = {each["channel"]["$ref"] for each in document["operations"].values() if each["action"] == "send"}
    assert sent == {f"#/channels/{event.type}" for event in service.service.publishes}
    assert len(document["channels"]) == 6


def test_messages_on_the_wire_fit_the_asyncapi_document(system, orders, new_sku):
    order = orders.post("/orders", basket((new_sku(), 1)))
    document = orders.get("/asyncapi.json")
    for name in ("warehouse", "orders"):
        query = "SELECT body::json FROM inbox_messages WHERE subject = %s"
        [(event,)] = until("the event", lambda: system.sql(name, query, order["id"]))  # noqa: B023
        [message] = document["channels"][event["type"]]["messages"].values()
        jsonschema.validate(event, message["payload"] | {"components": document["components"]})


def test_routes_with_a_body_document_its_errors_and_have_an_example(service):
    document = service.get("/openapi.json")
    operations = [each for path in document["paths"].values() for each in path.values() if "requestBody" in each]
    assert operations
    for operation in operations:
        assert {"400", "401", "403", "413", "415", "422", "503"} <= operation["responses"].keys()
    assert "examples" in json.dumps(document["components"]["schemas"])
    assert "HTTPValidationError" not in document["components"]["schemas"]


@pytest.mark.slow
def test_generated_requests_get_documented_answers_and_no_5xx(service, tmp_path):
    done = run(
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{service.url}/openapi.json",
        f"--header=Authorization: {service.http.headers['authorization']}",
        f"--checks={CHECKS}",
        "--phases=examples,coverage,fuzzing",
        "--max-examples=20",
        "--seed=1",
        "--no-color",
        cwd=tmp_path,
    )
    assert "passed" in done.stdout
