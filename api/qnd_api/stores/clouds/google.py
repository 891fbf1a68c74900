"""Google Cloud Storage."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from obstore.store import GCSStore

from qnd_api import records
from qnd_api.stores.clouds.base import Bucket, Cloud, output_of
from qnd_api.stores.errors import StoreError, Vocabulary

_ADDRESS = "https://storage.googleapis.com"
_KEY, _FILE = "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_APPLICATION_CREDENTIALS"
_KINDS_OF_THE_LIBRARY = ("service_account", "authorized_user")
# gcloud gives a token from its cache, which may have only minutes left.
_TOKEN_LASTS = timedelta(minutes=3)


class Google(Cloud):
    SCHEME = "gs://"
    SETTINGS = {
        "bearer_token": ("CLOUDSDK_AUTH_ACCESS_TOKEN",),
        "endpoint": ("STORAGE_EMULATOR_HOST",),
    }
    KEYS = (_KEY, "CLOUDSDK_AUTH_ACCESS_TOKEN")
    CHOICES = (_FILE,)
    WORDS = Vocabulary(
        service="Google Cloud Storage",
        endpoint_variable="STORAGE_EMULATOR_HOST",
        how_to_sign_in=(
            f"run `gcloud auth application-default login`, or set {_KEY}, as with --env-from-secret"
        ),
        causes={
            "AuthenticationRequired|InvalidAuthentication|401 Unauthorized": (
                "the token is stale or wrong: renew CLOUDSDK_AUTH_ACCESS_TOKEN, or sign in again"
            ),
            "UserProjectMissing": "bucket {bucket} bills its readers, which qnd cannot do: copy it",
        },
    )

    def find_keys(self) -> bool:
        if "bearer_token" in self.settings:
            return True
        if _KEY in self.variables:
            if _kind_of(self.variables[_KEY].encode()) != "service_account":
                raise StoreError(f"{_KEY} must hold the JSON of a service account's key")
            self.settings["service_account_key"] = self.variables[_KEY]
            return True
        folder = Path(self.variables.get("CLOUDSDK_CONFIG", os.path.expanduser("~/.config/gcloud")))
        usual = folder / "application_default_credentials.json"
        if _FILE in self.variables or os.path.isfile(usual):
            self._use_file(Path(self.variables.get(_FILE, usual)))
        elif os.path.isfile(folder / "credentials.db") and shutil.which("gcloud"):
            self.sign_in_with(lambda: self._token_of_gcloud("auth"))
        else:
            return False
        return True

    def _use_file(self, path: Path) -> None:
        try:
            kind = _kind_of(path.read_bytes())
        except OSError as error:
            raise StoreError(f"cannot read {path} ({error.strerror}): check {_FILE}") from None
        if kind in _KINDS_OF_THE_LIBRARY:
            self.settings["application_credentials"] = str(path)
        elif not kind:
            raise StoreError(f"{path} holds no Google credentials: check {_FILE}")
        elif shutil.which("gcloud"):
            self.sign_in_with(lambda: self._token_of_gcloud("auth", "application-default"))
        else:
            raise StoreError(f"{path} holds credentials of type {kind}: install gcloud to use them")

    def _token_of_gcloud(self, *group: str) -> dict[str, Any]:
        token = output_of(["gcloud", *group, "print-access-token"], self.variables)
        if not (token and token.isascii() and token.isprintable()):
            raise StoreError(f"gcloud gives no token: run `gcloud {' '.join(group)} login`")
        return {"token": token, "expires_at": datetime.now(UTC) + _TOKEN_LASTS}

    def _open(self, bucket: str, endpoint: str = _ADDRESS, **options: Any) -> Bucket:
        return GCSStore(bucket, base_url=endpoint, **options)

    def _open_mark(self, bucket: str, key: str, endpoint: str = _ADDRESS, **options: Any) -> Bucket:
        return GCSStore(key, base_url=f"{endpoint}/{bucket}", **options)


def _kind_of(credentials: bytes) -> object:
    return (records.parse(credentials) or {}).get("type")
