"""All that zpp uses of torchft: its lighthouse, which knows who is alive and hands out views."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import json
import os
from datetime import timedelta
from typing import Any

from zpp_train._base.address import Address
from zpp_train._elastic.roster import Status

# A node that has sent no heartbeat for so long is gone. Until then, no view is handed out.
GONE_SECONDS = 4.0
# After so long, a view leaves out a node that sends heartbeats but has not asked for the view.
_STRAGGLER_SECONDS = 8.0
_CALL_SECONDS = 3.0


class OtherVersionError(ValueError):
    pass


@functools.cache
def load() -> Any:
    os.environ.setdefault("RUST_LOG", "error")  # Or it would log every view.
    try:
        return importlib.import_module("torchft.coordination")
    except ImportError as error:
        raise ValueError(
            f"a coordinator needs torchft, which cannot be imported ({error}); install zpp with "
            f"its 'elastic' extra, on Linux"
        ) from error


def serve(address: Address) -> Any:
    """Start a lighthouse, which runs on its own threads for as long as the result is kept."""
    try:
        return load().LighthouseServer(
            bind=str(address),
            min_replicas=1,
            join_timeout_ms=int(1000 * _STRAGGLER_SECONDS),
            heartbeat_timeout_ms=int(1000 * GONE_SECONDS),
        )
    except RuntimeError as error:
        raise ValueError(f"cannot listen on {address}: {str(error).splitlines()[0]}") from None


class Client:
    """For one thread. Its calls raise ConnectionError, and the next one connects anew."""

    def __init__(self, address: Address, name: str) -> None:
        self._address, self._name = address, name
        self._version = importlib.metadata.version("zpp-train")
        self._client: Any = None

    def heartbeat(self) -> None:
        self._call("heartbeat", _CALL_SECONDS)

    def view(self, own: Status) -> list[Status]:
        """Raises OtherVersionError if `own` is new, and the job's nodes have another zpp."""
        data = {"zpp": self._version, "status": json.dumps(dataclasses.asdict(own))}
        # The lighthouse's web page shows the step.
        quorum = self._call("quorum", _STRAGGLER_SECONDS + _CALL_SECONDS, data=data, step=own.steps)
        view = []
        for member in quorum.participants:
            version = (member.data or {}).get("zpp")
            if version == self._version:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    view.append(Status(**json.loads(member.data["status"])))
            elif version is not None and member.step and not own.admitted:
                raise OtherVersionError(
                    f"the version of zpp-train is {self._version} here but {version} on "
                    f"{member.replica_id}"
                )
        return view

    def _call(self, method: str, seconds: float, **arguments: object) -> Any:
        try:
            self._client = self._client or load().LighthouseClient(
                f"http://{self._address}", timedelta(seconds=1)
            )
            timeout = timedelta(seconds=seconds)
            return getattr(self._client, method)(self._name, timeout=timeout, **arguments)
        except (RuntimeError, TimeoutError) as error:
            self._client = None
            raise ConnectionError(str(error)) from None
