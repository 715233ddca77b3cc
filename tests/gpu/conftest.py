"""A test here that takes `device` runs in a process where that GPU is installed. Its fixtures run outside, on the CPU.

`@pytest.mark.devices("h100")` chooses the GPUs; by default all simulated ones, and a real one if there is one.
"""

import inspect

import pytest

from support import devices


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("devices")
        metafunc.parametrize("device", chosen.args if chosen else (*devices.SIMULATED, "real"), indirect=True)


@pytest.fixture
def device(request):
    return devices.find(request.param)


@pytest.fixture(scope="session", autouse=True)
def stopping_the_servers():
    yield
    devices.stop_servers()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "device" not in pyfuncitem.funcargs:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    pyfuncitem.funcargs["device"].run(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
    return True
