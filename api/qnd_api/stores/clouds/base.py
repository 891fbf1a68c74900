"""What a cloud must tell the client, and the reading of its variables."""

import os
import re
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from obstore.store import AzureStore, GCSStore, S3Store

from qnd_api import stores
from qnd_api.stores.errors import StoreError, Vocabulary, diagnose

Bucket = S3Store | GCSStore | AzureStore

_FORMS = {
    "endpoint": (
        r"https?://[\w.:\[\]-]+(/[!-~]*)?",
        "must look like https://host:port, with no keys or quotes in it",
    ),
    "region": (r"[\w.-]+", "must be a region's name alone, with no quotes"),
    "account_name": (r"[a-z0-9]+", "must be an account's name alone: small letters and digits"),
}
_RENEWAL = timedelta(minutes=1)
_TOOL_SECONDS = 120
_SENDABLE = r"[ -~]+", "holds a character that cannot be sent: set it again"


class Cloud(ABC):
    """Making one raises a StoreError for a mistake in its variables."""

    SCHEME: ClassVar[str]
    WORDS: ClassVar[Vocabulary]
    # The library's name of each setting, and the variables that give it. The first wins.
    SETTINGS: ClassVar[Mapping[str, tuple[str, ...]]]
    # Any of these variables is enough to sign in with, on any machine.
    KEYS: ClassVar[tuple[str, ...]]
    # These choose among the keys on one machine.
    CHOICES: ClassVar[tuple[str, ...]] = ()
    # These say where a bucket is, and whoever sets them cannot learn the keys by it.
    WHEREABOUTS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, environment: Mapping[str, str]) -> None:
        _tidy_process_variables(stores.PREFIXES[self.SCHEME])
        # A Secret that was made from a file, or with `echo`, ends in a newline.
        self.variables = {name: text.strip() for name, text in environment.items() if text.strip()}
        self.settings: dict[str, Any] = {}
        self.client_options: dict[str, Any] = {}
        self._provider: Callable[[], Any] | None = None
        self._provider_error: StoreError | None = None
        for setting, spellings in self.SETTINGS.items():
            for name in filter(self.variables.__contains__, spellings):
                self.offer(setting, self.variables[name], source=name)
        self.has_keys = self.find_keys()

    @classmethod
    def account_in(cls, environment: Mapping[str, str]) -> str | None:
        """If a bucket's name means something only within an account."""
        return None

    @abstractmethod
    def find_keys(self) -> bool:
        """Complete the settings. With no keys, the library asks the machine's metadata service."""

    @abstractmethod
    def _open(self, bucket: str, **options: Any) -> Bucket: ...

    @abstractmethod
    def _open_mark(self, bucket: str, key: str, **options: Any) -> Bucket | None: ...

    def offer(self, setting: str, value: str | None, *, source: str) -> None:
        """Take it, unless the setting has a value."""
        if value and setting not in self.settings:
            pattern, rule = _FORMS.get(setting, _SENDABLE)
            if not re.fullmatch(pattern, value, re.ASCII):
                raise StoreError(f"{source} {rule}")
            self.settings[setting] = value.rstrip("/") if setting == "endpoint" else value

    def sign_in_with(self, provider: Callable[[], dict[str, Any]]) -> None:
        """It is asked now, and again when what it gave is about to expire."""
        keys, lock = provider(), threading.Lock()

        def provide() -> dict[str, Any]:
            nonlocal keys
            try:
                with lock:
                    if keys["expires_at"] < datetime.now(UTC) + _RENEWAL:
                        keys = provider()
                    return keys
            except StoreError as error:
                self._provider_error = error  # The library passes on only its text.
                raise

        self._provider = provide

    def open(self, bucket: str, *, client_options: Mapping[str, Any], **options: Any) -> Bucket:
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise StoreError(
                f"{self.SCHEME} must be followed by a {self.WORDS.bucket}'s name alone: "
                f"keys and the endpoint go in {stores.PREFIXES[self.SCHEME][0]}*"
            )
        return self._open(bucket, **self._options(client_options), **options)

    def open_mark(
        self, bucket: str, key: str, *, client_options: Mapping[str, Any], **options: Any
    ) -> Bucket | None:
        """One in which the empty path is `key/`, since the library drops a path's last slash."""
        assert key  # Or that path would be the bucket itself.
        return self._open_mark(bucket, key, **self._options(client_options), **options)

    def _options(self, client_options: Mapping[str, Any]) -> dict[str, Any]:
        allow_http = self.settings.get("endpoint", "").startswith("http://")
        return {
            "client_options": {"allow_http": allow_http, **self.client_options, **client_options},
            "credential_provider": self._provider,
            **self.settings,
        }

    def diagnose(self, error: Exception, bucket: str) -> StoreError:
        if (own := self._provider_error) and str(own) in str(error):
            return own
        endpoint = self.settings.get("endpoint", self.WORDS.service)
        return diagnose(str(error), self.WORDS, bucket, endpoint, has_keys=self.has_keys)


def output_of(command: Sequence[str], variables: Mapping[str, str]) -> str | None:
    """Of a tool that gives keys. None if it fails, which it explains on the terminal."""
    try:
        env = os.environ | dict(variables)
        output = subprocess.check_output(command, env=env, timeout=_TOOL_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace").strip()


def _tidy_process_variables(prefixes: tuple[str, ...]) -> None:
    """The library reads them too, whatever it is told, and panics at a newline."""
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        text = os.environ.get(name, "")
        if not text.strip():
            os.environ.pop(name, None)
        elif text != text.strip():
            os.environ[name] = text.strip()
