"""The heartbeat by which the driver notices a hang, on a fake clock and a dict for Ray's store."""

import pickle
from types import SimpleNamespace

import pytest

from harness.cluster import driver_link, ray_private
from harness.cluster.driver_link import StoreLink
from harness.data.plan import Plan
from tests.support import spec_of


@pytest.fixture
def link(monkeypatch):
    """The driver's link for a `hang_timeout` of 9 s. It has a `worker`, a `clock` and a `store`."""
    store, clock = {}, SimpleNamespace(now=100.0)
    monkeypatch.setattr(driver_link, "time", SimpleNamespace(monotonic=lambda: clock.now))
    calls = {"put_value": store.__setitem__, "get_value": store.get}
    calls |= {"has_value": store.__contains__, "pop_value": lambda key: store.pop(key, b"")}
    for name, call in calls.items():
        monkeypatch.setattr(ray_private, name, call)
    monkeypatch.setattr(StoreLink, "_keep_in_touch", lambda link: None)  # The tests do that.
    link = StoreLink(Plan(spec_of({"faults.hang_timeout": 9})))
    link.worker, link.clock, link.store = pickle.loads(pickle.dumps(link)), clock, store
    return link


def seconds_until_hung(link, meanwhile=lambda: None):
    """Return the seconds after which the driver calls it a hang, or None if not within 1,000."""
    for second in range(1, 1000):
        link.clock.now += 1
        meanwhile()
        link.worker._ask_and_beat()
        if link.has_hung():
            return second
    return None


def test_silence_is_a_hang_and_any_step_ends_it(link):
    link.note_update()
    assert seconds_until_hung(link, link.worker.stop_requested) is None
    assert seconds_until_hung(link) == 12


def test_starting_may_take_ten_minutes_more(link):
    assert 600 < seconds_until_hung(link) <= 612


def test_the_silence_of_a_slow_start_ends_with_the_first_update(link):
    for _ in range(300):
        link.clock.now += 1
        assert not link.has_hung()
    link.note_update()
    assert seconds_until_hung(link) == 12


def test_a_pause_of_the_driver_is_no_hang(link):
    link.note_update()
    link.has_hung()
    link.clock.now += 3600
    assert not link.has_hung()


def test_users_code_may_take_any_time_unless_it_waits_for_a_frozen_worker(link):
    link.note_update()
    with link.worker.excused():
        assert seconds_until_hung(link) is None
        with link.worker.excused(False):
            assert seconds_until_hung(link) == 12
        assert seconds_until_hung(link) is None


def test_a_stop_and_a_verdict_reach_the_workers_and_leave_no_key(link):
    worker = link.worker
    assert (worker.stop_requested(), worker.judged_at()) == (False, float("inf"))
    link.request_stop()
    link.judge_at(400)
    worker._ask_and_beat()
    assert (worker.stop_requested(), worker.judged_at()) == (True, 400)
    link.close()
    assert link.store == {}
