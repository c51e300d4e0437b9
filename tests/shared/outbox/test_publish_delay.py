import pytest

from shared.telemetry.metrics import REGISTRY
from tests.clocks import set_clock_off
from tests.shared.producing import producer as producer

SUM = "outbox_publish_delay_seconds_sum"


@pytest.mark.parametrize("minutes", [10, -10])
def test_delay_is_right_on_a_replica_whose_clock_is_not(producer, monkeypatch, minutes):
    set_clock_off(monkeypatch, minutes)
    producer.write("a", "note")
    producer.sql("UPDATE outbox_messages SET created_at = now() - interval '100 s'")
    before = REGISTRY.get_sample_value(SUM)
    producer.relay()
    assert 100 <= REGISTRY.get_sample_value(SUM) - before < 200
