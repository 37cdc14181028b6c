"""The live service: its configuration, store, engine, HTTP API and dashboard."""
