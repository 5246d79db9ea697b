"""The private parts of Ray that we need, for want of public ones. tests/slow/test_ray.py checks each."""

import os
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ray._private import ray_constants, services, utils


@contextmanager
def _changed(values: MutableMapping[str, Any], **changes: Any) -> Iterator[None]:
    before = {name: values[name] for name in changes if name in values}
    values.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del values[name]
        values.update(before)


def known_address() -> str | None:
    """RAY_ADDRESS, or what `ray start` left. The public "auto" would also join another script's private instance."""
    address: str | None = services.get_ray_address_from_environment(None, None)
    return address


def without_sigterm_handler() -> AbstractContextManager[None]:
    """`ray.init` sets a handler that exits at once, even while it is starting processes that would be left behind."""
    return _changed(vars(utils), set_sigterm_handler=lambda handler: None)


@contextmanager
def on_loopback_only() -> Iterator[None]:
    """Ray has read this switch on import, and its daemons will read the variable."""
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with _changed(os.environ, **variables), _changed(vars(ray_constants), ENABLE_RAY_CLUSTER=False):
        yield
