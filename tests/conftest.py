import pytest


@pytest.fixture(params=["numpy", "auto"])
def kernels(request):
    """Each kernel tier, as Session's `kernels` argument."""
    return request.param
