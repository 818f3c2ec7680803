"""Encryption of values that a run needs again but the store must not show.

The key is never in the store: it is `BACKSTAY_REDACT_KEY`, or a file in the user's data folder.
"""

import hashlib
import hmac
import json
import logging
import os
import secrets
import socket
import tempfile
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_data_path

from backstay.core.codec import pack, unpack
from backstay.core.errors import RunMismatch
from backstay.core.masking import Masker, Rules

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hpke import Suite

KEY_VARIABLE = "BACKSTAY_REDACT_KEY"

_NONCE_BYTES = 12
_ENVELOPE = "backstay:sealed:"


def private_key() -> bytes:
    given = os.environ.get(KEY_VARIABLE, "").strip()
    return os.fsencode(given) or _key_in(key_file())


FORMATS = Rules(tuple, tokens=True, pii=False, private_key=private_key)
"""Masks well-known formats. It is for a process that does not know a run's own secrets."""


def key_file() -> Path:
    return user_data_path("backstay") / "redact.key"


def owner_key() -> bytes:
    """A key that only this user has, on this machine. Unlike `private_key`, it is never shared."""
    key = _key_in(user_data_path("backstay") / "owner.key")
    return hmac.digest(key, socket.gethostname().encode(), "sha256")


def signature(value: object) -> str:
    """Proof that this user, on this machine, has vouched for a JSON value."""
    text = json.dumps(value, sort_keys=True).encode()
    return hmac.digest(owner_key(), text, "sha256")[:16].hex()


@cache
def _key_in(path: Path) -> bytes:
    fresh = secrets.token_hex(32).encode()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
                file.write(fresh)
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)  # of two processes one wins, and neither sees half a key
        return path.read_bytes().strip() or fresh
    except OSError as error:
        message = "%s cannot be used (%s), so placeholders will differ after a restart. Set %s."
        logging.getLogger("backstay").warning(message, path, error.strerror, KEY_VARIABLE)
        return fresh


def seal(key: bytes, name: str, data: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _cipher(key).encrypt(nonce, data, name.encode(errors="surrogatepass"))


def unseal(key: bytes, name: str, data: bytes) -> bytes | None:
    """Decrypt `data`. None if it was sealed under another key or name."""
    from cryptography.exceptions import InvalidTag

    nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
    try:
        return _cipher(key).decrypt(nonce, rest, name.encode(errors="surrogatepass"))
    except InvalidTag:
        return None


def opened(key: bytes, name: str, data: bytes) -> bytes:
    if (value := unseal(key, name, data)) is None:
        raise wrong_key(name)
    return value


def wrong_key(name: str) -> RunMismatch:
    return RunMismatch(
        f"This run has {name} on record, encrypted because it holds a secret. Resume it with "
        f"the Redact and the key that it had. To share a key, set {KEY_VARIABLE}."
    )


def public_key(key: bytes) -> bytes:
    """The public key with which someone who lacks `key` can seal a value for its holders."""
    return _key_pair(key).public_key().public_bytes_raw()


def seal_for(public: bytes, name: str, data: bytes) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

    return _hpke().encrypt(data, X25519PublicKey.from_public_bytes(public), info=name.encode())


def received(key: bytes, name: str, data: bytes) -> bytes | None:
    """Decrypt the result of `seal_for`. None if that was for another key or name."""
    from cryptography.exceptions import InvalidTag

    try:
        return _hpke().decrypt(data, _key_pair(key), info=name.encode())
    except InvalidTag:
        return None


def enveloped(text: str, name: str, masker: Masker) -> str:
    return _ENVELOPE + seal(masker.private_key(), name, pack(text)).hex()


def from_envelope(text: str, name: str, masker: Masker) -> str:
    """Decrypt the result of `enveloped`. Any other text is returned as it is."""
    if not text.startswith(_ENVELOPE):
        return text
    data = bytes.fromhex(text.removeprefix(_ENVELOPE))
    return str(unpack(opened(masker.private_key(), name, data)))


@lru_cache(maxsize=4)
def _cipher(key: bytes) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(hashlib.sha256(b"seal:" + key).digest())


def _key_pair(key: bytes) -> "X25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(hashlib.sha256(b"pair:" + key).digest())


def _hpke() -> "Suite":
    from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

    return Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)
