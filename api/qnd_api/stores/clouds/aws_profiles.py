"""A profile in the files that AWS's tools share."""

import configparser
import os
import shlex
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from qnd_api import records
from qnd_api.stores.clouds.base import output_of
from qnd_api.stores.errors import StoreError

VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
# Only AWS's own command can turn these into keys. They win over plain keys beside them.
_SIGN_INS = {"role_arn", "sso_session", "sso_start_url", "login_session"}
_PLAIN_KEYS = {"aws_access_key_id", "aws_secret_access_key"}
# A sign-in tool may replace the keys in their file.
_READ_AGAIN = timedelta(minutes=2)


class Profile:
    """Empty if none is named and there is no default."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        named = next(filter(None, map(variables.get, VARIABLES)), None)
        self.name = named or "default"
        config = _sections(variables.get("AWS_CONFIG_FILE", "~/.aws/config"))
        keys = _sections(variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        config.setdefault("profile default", config.get("default", {}))
        if named and not (f"profile {named}" in config or named in keys):
            raise StoreError(f"there is no AWS profile {named}: check AWS_PROFILE")
        self.settings = config.get(f"profile {self.name}", {}) | keys.get(self.name, {})
        of_s3 = config.get(f"services {self.settings.get('services')}", {}).get("s3", "")
        for name, _, value in (line.partition("=") for line in of_s3.splitlines()):
            if name.strip() == "endpoint_url":
                self.settings["endpoint_url"] = value.strip()

    @property
    def has_keys(self) -> bool:
        return bool(self.settings.keys() & {*_SIGN_INS, *_PLAIN_KEYS, "credential_process"})

    def keys(self) -> dict[str, Any]:
        """As the library takes them."""
        told = self._told()
        access, secret, token = map(told.get, ("AccessKeyId", "SecretAccessKey", "SessionToken"))
        if not all(map(_can_be_sent, (access, secret, token or "none"))):
            raise self._unusable("its keys are incomplete or malformed")
        try:
            until = datetime.fromisoformat(told["Expiration"]).astimezone(UTC)
        except (KeyError, TypeError, ValueError):
            until = datetime.now(UTC) + _READ_AGAIN
        keys = {"access_key_id": access, "secret_access_key": secret, "token": token or None}
        return keys | {"expires_at": until}

    def _told(self) -> dict[str, Any]:
        """In the format of a `credential_process`."""
        settings = self.settings
        if settings.keys() & _SIGN_INS:
            if not shutil.which("aws"):
                raise self._unusable(
                    "a role or a single sign-on needs version 2 of the aws command"
                )
            command = ["aws", "configure", "export-credentials", f"--profile={self.name}"]
        elif settings.keys() & _PLAIN_KEYS:
            return {
                "AccessKeyId": settings.get("aws_access_key_id"),
                "SecretAccessKey": settings.get("aws_secret_access_key"),
                "SessionToken": settings.get("aws_session_token"),
            }
        else:
            try:
                command = shlex.split(settings.get("credential_process", "")) or ["false"]
            except ValueError:
                raise self._unusable("its credential_process has an open quote") from None
        if (text := output_of(command, self._variables)) is None:
            raise self._unusable(
                f"`{shlex.join(command) if command[0] == 'aws' else command[0]}` fails"
            )
        return records.parse(text) or {}

    def _unusable(self, cause: str) -> StoreError:
        return StoreError(
            f"AWS profile {self.name} gives no keys ({cause}): mend it, or sign in again"
        )


def _can_be_sent(key: object) -> bool:
    return isinstance(key, str) and bool(key) and key.isascii() and key.isprintable()


def _sections(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        with open(path := os.path.expanduser(path), encoding="utf-8-sig") as file:
            parser.read_file(file)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, UnicodeError, configparser.Error):  # Its text may quote a key.
        raise StoreError(f"{path} cannot be read as [profile]s of NAME = VALUE: mend it") from None
    return {
        " ".join(name.replace('"', " ").split()): {k: v for k, v in parser[name].items() if v}
        for name in parser.sections()
    }
