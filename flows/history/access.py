"""Connects to a Prefect server, and checks who can access it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptflow.base.errors import CkptflowError
from flows.cli import terminal
from flows.history import servers

# With Prefect's own five tries, each call to a server that has died would take a minute.
_CLIENT_SETTINGS = {"PREFECT_CLIENT_MAX_RETRIES": 2, "PREFECT_API_REQUEST_TIMEOUT": 20}


@contextmanager
def use_server(url: str, secret: str | None) -> Iterator[None]:
    """Point Prefect's client at a server while the block runs."""
    from prefect import settings

    values: dict[str, Any] = {"PREFECT_API_URL": url}
    values |= {name: value for name, value in _CLIENT_SETTINGS.items() if name not in os.environ}
    if secret:
        values["PREFECT_API_AUTH_STRING"] = secret
    updates = {getattr(settings, name): value for name, value in values.items()}
    with settings.temporary_settings(updates):
        yield


def ui_url() -> str:
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    api = str(settings.api.url)
    if api == servers.persistent_server_url():
        return api.removesuffix("/api") + "/v2"
    return str(settings.ui_url).rstrip("/")  # which Prefect derives for its Cloud too


def require_access(url: str) -> None:
    """Raise unless the server answers and accepts our credentials."""
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        if client.api_healthcheck():  # it returns the error, or None if the server is healthy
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


def report_server_access(auth: bool, consequence: str) -> None:
    """Say where the password of our persistent server is, or warn that it has none.

    ``auth`` is whether the user asked for a password, and ``consequence`` ends the warning. This
    asks the server itself, since another command may have started it.
    """
    import httpx
    from prefect.settings import get_current_settings

    api = str(get_current_settings().api.url)
    if api != servers.persistent_server_url():
        if auth:
            raise CkptflowError(f"auth=true cannot protect {api}, which is not our server.")
        return
    if httpx.post(f"{api}/flows/count", timeout=60, trust_env=False).status_code == 401:
        if servers.saved_secret():
            terminal.print_note(f"The password is in {servers.secret_file()}.")
    elif auth:
        raise CkptflowError("The UI is running with no password. Start it again with auth=true.")
    else:
        terminal.warn(
            f"Every user of this machine can reach it, {consequence}. auth=true stops that."
        )
