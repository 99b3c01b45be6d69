"""Libraries built against MXNet's lib_api.h, as adapters onto the Python API.

Only C values cross the boundary. Start reading at `loading.load`.
"""
