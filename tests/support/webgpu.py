"""onnxruntime's real WebGPU provider. `.ci/oracles` installs it, with a software driver."""

from functools import cache

import pytest

from narrowcast.errors import UsageError
from narrowcast.formats.onnx.runner.providers import provider_named


@cache
def _found():
    try:
        return provider_named("webgpu")
    except UsageError:
        return None


def webgpu():
    """The provider's name. Skips the test if it is not here."""
    return _found() or pytest.skip("needs onnxruntime-ep-webgpu and a Vulkan driver")
