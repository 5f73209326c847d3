"""How a person proves who they are without showing the server their credentials.

The command stores a `Login` with their name and the hash of a new secret, and the API server
refuses one with any other name. The server trades that secret for a token of its own.
"""

import hashlib
import re

from msgspec import Struct

API_VERSION = "gpubus.io/v1alpha1"
LOGINS = f"/apis/{API_VERSION}/logins"
ROUTE = "/v1/login"
PROOF = "gpubus-login:"
"""This, a Login's name, a colon and its secret make the token for `ROUTE`."""
SLOTS = "0123456789abcdef"
"""One person's Logins can have only so many names, so nobody can store more."""
NAME_WORDS, NAME_LENGTH = "[A-Za-z0-9]+", 200


class User(Struct, omit_defaults=True):
    """As the API server knows them."""

    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class LoginSpec(Struct, rename="camel"):
    user: User
    secret_hash: str


class Session(Struct):
    token: str


def login_name(user: User, slot: str) -> str:
    """The admission policy works out the same."""
    return ".".join([slot, *re.findall(NAME_WORDS, user.username[:NAME_LENGTH])]).lower()


def login_manifest(user: User, slot: str, secret: str) -> dict[str, object]:
    return {
        "apiVersion": API_VERSION,
        "kind": "Login",
        "metadata": {"name": login_name(user, slot)},
        "spec": LoginSpec(user, hashed(secret)),
    }


def hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
