"""The monitor's HTTP side. `server.run` starts it, and `app.create_app` gives the ASGI app."""

from streammetrics.core.errors import import_extra

for _module in (
    "fastapi",
    "fastapi_offline",
    "httptools",
    "plotly",
    "prometheus_client",
    "uvicorn",
):
    import_extra(_module, "serve")
