"""Azure Blob Storage. A URL names a container, and a variable names its account."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from obstore.store import AzureStore

from qnd_api.stores.clouds.base import Bucket, Cloud
from qnd_api.stores.errors import StoreError, Vocabulary

_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_IN_THE_STRING = {
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
_OF_AN_APPLICATION = ("client_secret", "federated_token_file")
_STORAGE_KEYS = "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or the connection string"


class Azure(Cloud):
    SCHEME = "az://"
    SETTINGS = {
        "account_name": ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"),
        "account_key": ("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
        "sas_key": ("AZURE_STORAGE_SAS_TOKEN",),
        "endpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT",),
        "client_id": ("AZURE_CLIENT_ID",),
        "client_secret": ("AZURE_CLIENT_SECRET",),
        "tenant_id": ("AZURE_TENANT_ID",),
        "authority_host": ("AZURE_AUTHORITY_HOST",),
        "federated_token_file": ("AZURE_FEDERATED_TOKEN_FILE",),
    }
    KEYS = (_STRING, *SETTINGS["account_key"], *SETTINGS["sas_key"], "AZURE_CLIENT_SECRET")
    CHOICES = SETTINGS["federated_token_file"]
    WHEREABOUTS = SETTINGS["account_name"]
    WORDS = Vocabulary(
        service="Azure Blob Storage",
        bucket="container",
        endpoint_variable="AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_SERVICE_ENDPOINT",
        how_to_sign_in="run `az login`, or set AZURE_STORAGE_KEY, as with --env-from-secret",
        causes={
            "AuthenticationFailed|failed to authenticate|InvalidAuthenticationInfo": (
                f"{{endpoint}} refuses the key as wrong or stale: check {_STORAGE_KEYS}"
            ),
            "Invalid ?Access ?Key|SasKey|SAS": f"the key is malformed: check {_STORAGE_KEYS}",
        },
    )

    @classmethod
    def account_in(cls, environment: Mapping[str, str]) -> str | None:
        fields = _fields_of(environment.get(_STRING, ""))
        host = fields.get("blobendpoint", "").partition("://")[2]
        named = (environment.get(name, "").strip() for name in cls.WHEREABOUTS)
        return next(filter(None, (fields.get("accountname"), host.partition(".")[0], *named)), None)

    def find_keys(self) -> bool:
        if _STRING in self.variables:
            self._read_connection_string()
        if "account_name" not in self.settings:
            raise StoreError(f"az:// needs an account: set AZURE_STORAGE_ACCOUNT, or {_STRING}")
        if self.settings.keys() & {"account_key", "sas_key"}:
            kind = "access_key" if "account_key" in self.settings else "sas_token"
            self.settings["credential_type"] = kind
        elif self.settings.keys() & _OF_AN_APPLICATION:
            if not self.settings.keys() >= {"client_id", "tenant_id"}:
                raise StoreError(
                    "an application needs AZURE_CLIENT_ID and AZURE_TENANT_ID: set both"
                )
        elif self._has_signed_in():
            self.settings["use_azure_cli"] = True
        else:
            return False
        return True

    def _read_connection_string(self) -> None:
        """As in `az`, its account and its key win over the other variables."""
        fields, source = _fields_of(self.variables[_STRING]), f"in {_STRING},"
        if not fields.keys() & {"accountname", "blobendpoint"}:
            raise StoreError(f"{_STRING} has no AccountName or BlobEndpoint: copy it again")
        self.settings = {name: text for name, text in self.settings.items() if name == "endpoint"}
        account = self.account_in(self.variables)
        self.offer("account_name", account, source=f"{source} the account")
        for name, setting in _IN_THE_STRING.items():
            self.offer(setting, fields.get(name), source=f"{source} {name}")
        if suffix := fields.get("endpointsuffix"):
            self.offer(
                "endpoint", f"https://{account}.blob.{suffix}", source=f"{source} the address"
            )

    def _has_signed_in(self) -> bool:
        folder = self.variables.get("AZURE_CONFIG_DIR", os.path.expanduser("~/.azure"))
        return os.path.isfile(os.path.join(folder, "azureProfile.json")) and bool(
            shutil.which("az")
        )

    def _open(self, bucket: str, **options: Any) -> Bucket:
        return AzureStore(bucket, **options)

    def _open_mark(self, bucket: str, key: str, **options: Any) -> None:
        """Azure's tools mark a folder with an empty blob of its very name."""


def _fields_of(connection_string: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in connection_string.split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in pairs}
