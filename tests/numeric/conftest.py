import math

import pytest

from narrowcast.numeric import arrays, kernels


def forget_kernels():
    for cached in (arrays._prepare, kernels.converter, kernels.measurer, kernels.exponent_counter):
        cached.cache_clear()


@pytest.fixture(scope="module", params=["compiled", "interpreted"])
def backend(request):
    """Kernels are compiled at once, or only for the thread pool."""
    with pytest.MonkeyPatch.context() as patch:
        for limit in ("INTERPRETED_WORK", "LONG_RUN"):
            patch.setattr(kernels, limit, 0 if request.param == "compiled" else math.inf)
        forget_kernels()
        yield request.param
    forget_kernels()
