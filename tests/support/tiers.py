"""A pytest plugin that orders and groups the tests, and keeps Ray inside the system tier.

Unmarked tests are the quick tier. `learning` tests train until a game is learned, and only `system`
tests may start Ray.
"""

import contextlib
import threading

import psutil
import pytest

SLOW_TIERS = ("system", "learning")
# Even a Ray that is stopped at once has lived for longer than this.
_POLL_SECONDS = 0.25
_known_heads = set()


def ray_heads():
    """Return the control servers among this process's descendants. Each Ray has one."""
    heads = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name() == "gcs_server":
                heads.add(process)
    return heads


def pytest_collection_modifyitems(items):
    """Put the long tests first, so that xdist's workers finish together on the short ones.

    Tests that share a fixture go to one worker, because each worker would build the fixture anew.
    """
    items.sort(key=lambda item: [item.get_closest_marker(tier) is None for tier in SLOW_TIERS])
    for item in items:
        if not item.get_closest_marker("xdist_group") and (group := _fixture_group(item)):
            item.add_marker(pytest.mark.xdist_group(group))


def _fixture_group(item):
    """Return the xdist group of a test that uses a shared fixture of ours, or else None."""
    fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
    # A plugin's fixture, such as `tmp_path_factory`, has no `baseid`.
    shared = [fixture for fixture in fixtures if fixture.scope != "function" and fixture.baseid]
    for fixture in shared:
        if fixture.scope == "session":
            return fixture.argname
    return item.path.stem if shared else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _ray_guard(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _ray_guard(item):
        return (yield)


@contextlib.contextmanager
def _ray_guard(item):
    """Fail a test outside the system tier if a new Ray appears, in this process or in a child."""
    if item.get_closest_marker("system"):
        try:
            yield
        finally:
            # A shared fixture's cluster outlives this test, and is no fault of the next one.
            _known_heads.update(ray_heads())
        return
    started = set()
    over = threading.Event()

    def watch():
        while not over.wait(_POLL_SECONDS):
            started.update(ray_heads() - _known_heads)

    watcher = threading.Thread(target=watch, name="ray-guard", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        _known_heads.update(started)
    if started:
        pytest.fail(
            f"{item.name} started Ray, which only the system tier may do. "
            "Mark it with @pytest.mark.system, or run with local=True or --local.",
            pytrace=False,
        )
