"""onnxruntime's execution providers, plugins included."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

import onnxruntime as ort

from narrowcast.devices import CPU, CUDA
from narrowcast.errors import UsageError
from narrowcast.verify.workloads.episodes import CannotRun

PLUGIN_PREFIX = "onnxruntime_ep_"  # onnxruntime's convention for the packages of plugins
# TensorRT's users list CUDA after it, for the nodes that it does not take.
SECOND_CHOICE = {"TensorrtExecutionProvider": CUDA.provider}
OTHER_NAMES = {"directml": "dml"}


@cache
def register_plugins() -> list[str]:
    """Register each installed plugin, and return the complaints of those that did not load."""
    complaints = []
    for module in pkgutil.iter_modules():
        if module.name.startswith(PLUGIN_PREFIX):
            try:
                path = import_module(module.name).get_library_path()
                ort.register_execution_provider_library(module.name, path)
            except Exception as error:  # onnxruntime's errors have no common base
                if "already registered" not in str(error):
                    complaints.append(f"{module.name} does not load: {error}")
    return complaints


def provider_named(name: str) -> str:
    """onnxruntime's name for a provider. Letter case and `ExecutionProvider` do not matter."""
    wanted = _short(name)
    available = {_short(provider): provider for provider in ort.get_available_providers()}
    complaints = []
    if wanted not in available:
        complaints = register_plugins()
        available |= {_short(device.ep_name): device.ep_name for device in ort.get_ep_devices()}
    if wanted not in available:
        missing = f"onnxruntime has no provider {name!r} with a device here"
        advice = f"install its package and driver, or choose from {', '.join(available)}"
        raise UsageError("; ".join([missing, *complaints, advice]))
    return str(available[wanted])


def _short(provider: str) -> str:
    name = provider.lower().removesuffix("executionprovider")
    return OTHER_NAMES.get(name, name)


def open_session(
    model: bytes | Path, options: ort.SessionOptions, provider: str
) -> ort.InferenceSession:
    """Load a model on this provider, or fail. `options` are changed, and serve one session.

    onnxruntime's own errors pass through.
    """
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    built_in, providers = ort.get_available_providers(), None
    # A registered plugin may be listed as available too, but starts only through its device.
    if provider not in built_in:
        register_plugins()
    plugged = [
        device
        for device in ort.get_ep_devices()
        if device.ep_name == provider and "library_path" in device.ep_metadata
    ]
    if plugged:
        options.add_provider_for_devices(plugged[:1], {})
    elif provider in built_in:
        providers = [name for name in (provider, SECOND_CHOICE.get(provider)) if name in built_in]
    else:
        raise CannotRun(f"{provider} has no device here")
    session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    if provider not in session.get_providers():
        raise CannotRun(f"{provider} did not start; check its driver and libraries")
    return session


def fallbacks(session: ort.InferenceSession) -> list[str]:
    """The nodes that the session's provider left to the CPU, each as `name (operator)`."""
    if session.get_providers() == [CPU.provider]:
        return []
    parts = session.get_provider_graph_assignment_info()
    nodes = (node for part in parts if part.ep_name == CPU.provider for node in part.get_nodes())
    return [f"{node.name} ({node.op_type})".lstrip() for node in nodes]
