"""The monitor's HTTP side. `server.run` starts it, and `app.create_app` gives the ASGI app."""
