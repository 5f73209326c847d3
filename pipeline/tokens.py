"""How a reader shows the server who it is."""

AUDIENCE = "gpubus"
TOKEN_HEADER = "X-Gpubus-Token"
"""The API server's proxy removes `Authorization`, so through it the token travels here."""
TOKEN_S = 600
"""How long a token that the command gets is good for."""
VIEWER_ACCOUNT = "gpubus-viewer"
