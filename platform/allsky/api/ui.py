"""Opening MLflow's pages."""

from collections.abc import Callable

from allsky.errors import UserError, without_secrets
from allsky.tracking.client import tracking_uri
from allsky.tracking.server import runs_page, serving


def ui(on_ready: Callable[[str], None], *, port: int = 5000) -> None:
    """Serve the runs on loopback until interrupted, and tell `on_ready` their address.

    If MLFLOW_TRACKING_URI names a server, its address is given and none is started.
    """
    if (uri := tracking_uri()).startswith(("http://", "https://")):
        on_ready(runs_page(without_secrets(uri)))
        return
    with serving(port) as (page, server):
        on_ready(page)
        server.wait()
        raise UserError("MLflow's server has stopped. Its log is in ALLSKY_HOME, as ui-PORT.log.")
