"""The TLS options in a Redis URL. Left to itself, Kombu would check no certificate."""

import os
import ssl
from urllib.parse import parse_qsl, urlencode

from tunefleet.errors import BadInput, suggest

ADVICE = (
    "add ?ssl_ca_certs=FILE to the URL for a private authority, use the host name that the "
    "certificate has, or add ?ssl_cert_reqs=none to check nothing"
)

_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TEXTS = ("ssl_ca_data", "ssl_password", "ssl_ciphers")
_CHOICES: dict[str, dict[str, object]] = {
    "ssl_cert_reqs": {
        "required": ssl.CERT_REQUIRED,
        "optional": ssl.CERT_OPTIONAL,
        "none": ssl.CERT_NONE,
    },
    "ssl_check_hostname": {"true": True, "false": False},
}


def split_off(url: str) -> tuple[str, dict[str, object] | None]:
    """The URL without them, and the options for redis-py. None means no TLS."""
    address, _, query = url.partition("?")
    pairs = parse_qsl(query)
    given = {name: _value(name, text) for name, text in pairs if name.startswith("ssl_")}
    if not given and not url.startswith("rediss://"):
        return url, None
    options = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True} | given
    if options["ssl_cert_reqs"] == ssl.CERT_NONE:
        options["ssl_check_hostname"] = False
    others = urlencode([pair for pair in pairs if pair[0] not in given])
    return f"{address}?{others}" if others else address, options


def _value(name: str, text: str) -> object:
    if name in _CHOICES:
        choices, word = _CHOICES[name], text.lower().removeprefix("cert_")
        if word not in choices:
            raise BadInput(f"the broker's {name} cannot be '{text}'; {suggest(word, choices)}")
        return choices[word]
    if name not in (known := (*_CHOICES, *_FILES, *_TEXTS)):
        raise BadInput(f"the broker's URL has an unknown option '{name}'; {suggest(name, known)}")
    if name in _FILES and not os.access(text, os.R_OK):
        raise BadInput(f"the broker's {name}, {text}, cannot be read; give a path on this host")
    return text
