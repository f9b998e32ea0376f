import pytest

from tests.views.samples import long_life


@pytest.fixture(scope="session")
def long_capture(tmp_path_factory):
    """Hundreds of failures of one kind come before the only one of another."""
    failing = {upgrade: f"no room on disk {upgrade}" for upgrade in range(500, 1100, 2)} | {2400: "rare"}
    return long_life(tmp_path_factory.mktemp("long") / "long.pcapng", 2500, failing)
