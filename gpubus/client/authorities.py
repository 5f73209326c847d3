"""Reads the system's certificate authorities only once a connection needs them.

aiohttp reads them twice on its first import, which is a sixth of a short command. So it is
imported here without them, and each of the command's TLS calls brings a context of its own.
"""

import importlib
import os
import ssl
from typing import Any

_VARIABLE = "SSL_CERT_FILE"

_given, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), os.devnull
try:
    importlib.import_module("aiohttp")
finally:
    del os.environ[_VARIABLE]
    os.environ.update({} if _given is None else {_VARIABLE: _given})


class _OnFirstUse(ssl.SSLContext):
    _loaded = False

    def wrap_bio(self, *args: Any, **settings: Any) -> ssl.SSLObject:
        if not self._loaded:
            self.load_default_certs()
            self._loaded = True
        return super().wrap_bio(*args, **settings)


SYSTEM_TLS = _OnFirstUse(ssl.PROTOCOL_TLS_CLIENT)
"""For a plain URL too, which may redirect to TLS."""
