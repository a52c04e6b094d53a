"""Serves HTTP: sockets, uvicorn, workers, middleware and routes."""
