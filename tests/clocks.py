from datetime import datetime, timedelta


def set_clock_off(monkeypatch, minutes):
    """This process's clock, as `shared.values.now` reads it. The database's stays right."""

    class Skewed(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=minutes)

    monkeypatch.setattr("shared.values.datetime", Skewed)
