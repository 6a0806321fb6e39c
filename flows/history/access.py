"""Reaching a Prefect server: its address, its password, and its pages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptflow.base.errors import CkptflowError
from flows.cli import terminal
from flows.history import servers

# With Prefect's own five tries, each call to a server that has died would take a minute.
_PATIENCE = {"PREFECT_CLIENT_MAX_RETRIES": 2, "PREFECT_API_REQUEST_TIMEOUT": 20}


@contextmanager
def using(url: str, secret: str | None) -> Iterator[None]:
    from prefect import settings

    values: dict[str, Any] = {"PREFECT_API_URL": url}
    values |= {name: value for name, value in _PATIENCE.items() if name not in os.environ}
    if secret:
        values["PREFECT_API_AUTH_STRING"] = secret
    with settings.temporary_settings({getattr(settings, n): value for n, value in values.items()}):
        yield


def ui_url() -> str:
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    api = str(settings.api.url)
    if api == servers.standing_url():
        return api.removesuffix("/api") + "/v2"
    return str(settings.ui_url).rstrip("/")  # which Prefect derives for its Cloud too


def require_access(url: str) -> None:
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise CkptflowError(
                f"The Prefect server at {url} does not answer. Start it, or unset PREFECT_API_URL."
            )
        try:
            client.read_flows(limit=1)  # the health check needs no password
        except PrefectHTTPStatusError as error:
            raise CkptflowError(
                f"The Prefect server at {url} refuses us (HTTP {error.response.status_code}). "
                "Check PREFECT_API_AUTH_STRING and PREFECT_API_URL."
            ) from None


def say_who_can_reach(auth: bool, and_then: str) -> None:
    """Of our own standing server, whichever command started it."""
    import httpx
    from prefect.settings import get_current_settings

    if (api := str(get_current_settings().api.url)) != servers.standing_url():
        if auth:
            raise CkptflowError(f"auth=true cannot protect {api}, which is not our server.")
        return
    if httpx.post(f"{api}/flows/count", timeout=60, trust_env=False).status_code == 401:
        if servers.kept_secret():
            terminal.note(f"The password is in {servers.secret_file()}.")
    elif auth:
        raise CkptflowError("The UI is running with no password. Start it again with auth=true.")
    else:
        terminal.warn(f"Every user of this machine can reach it, {and_then}. auth=true stops that.")
