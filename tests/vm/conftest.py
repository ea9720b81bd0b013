import pytest

from tests.cluster.harness.lab import Lab
from tests.cluster.harness.waiting import LabError
from tests.vm.guest import Guest


@pytest.fixture(scope="session")
def running_guest():
    """A guest that is already up is used as it is, and stays up."""
    guest = Guest(lab := Lab())
    try:
        guest.sh("true")
    except LabError:
        pass
    else:
        yield guest
        return
    try:
        lab.up()
        guest.boot()
        guest.install_chart()
        yield guest
    finally:
        guest.vm("down")
        lab.down()


@pytest.fixture
def guest(running_guest):
    yield running_guest
    # pytest shows these only for a test that failed.
    print(running_guest.log()[-8000:], running_guest.describe_agent())
    running_guest.delete_pods()
    running_guest.wait_until_fine()
