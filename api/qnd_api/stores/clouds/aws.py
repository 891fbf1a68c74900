"""S3, and the stores that speak its protocol."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from obstore.store import S3Store

from qnd_api.stores.clouds import aws_profiles
from qnd_api.stores.clouds.base import Bucket, Cloud
from qnd_api.stores.errors import StoreError, Vocabulary

_BOTH = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class Aws(Cloud):
    SCHEME = "s3://"
    SETTINGS = {
        "access_key_id": ("AWS_ACCESS_KEY_ID",),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
        "session_token": ("AWS_SESSION_TOKEN",),
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    }
    KEYS = ("AWS_ACCESS_KEY_ID",)
    CHOICES = aws_profiles.VARIABLES
    WHEREABOUTS = (*SETTINGS["region"], *SETTINGS["endpoint"])
    WORDS = Vocabulary(
        service="AWS S3",
        endpoint_variable="AWS_ENDPOINT_URL",
        how_to_sign_in=f"set {_BOTH}, as with --env-from-secret, or AWS_PROFILE",
        causes={
            "InvalidAccessKeyId": (
                "{endpoint} does not know the access key: check AWS_ACCESS_KEY_ID, or the profile"
            ),
            "SignatureDoesNotMatch": (
                "{endpoint} refuses the secret key: check AWS_SECRET_ACCESS_KEY, or the profile"
            ),
            "ExpiredToken|InvalidToken|TokenRefreshRequired": (
                "the session token is stale or wrong: renew AWS_SESSION_TOKEN, or sign in again"
            ),
            "AuthorizationHeaderMalformed|PermanentRedirect|redirect without LOCATION": (
                "bucket {bucket} is in another region: set AWS_REGION"
            ),
        },
    )

    def find_keys(self) -> bool:
        has_keys = "access_key_id" in self.settings
        if has_keys != ("secret_access_key" in self.settings):
            raise StoreError(f"only one of {_BOTH} is set: set both")
        profile = aws_profiles.Profile(self.variables)
        for setting, name in (("region", "region"), ("endpoint", "endpoint_url")):
            source = f"in AWS profile {profile.name}, {name}"
            self.offer(setting, profile.settings.get(name), source=source)
        if authority := self.variables.get("AWS_CA_BUNDLE", profile.settings.get("ca_bundle")):
            try:
                self.client_options["root_certificate"] = Path(authority).expanduser().read_bytes()
            except OSError as error:
                raise StoreError(f"cannot read the CA in {authority}: {error.strerror}") from None
        has_a_role = "AWS_WEB_IDENTITY_TOKEN_FILE" in self.variables
        if profile.has_keys and not has_keys:
            self.sign_in_with(lambda: aws_profiles.Profile(self.variables).keys())
        return has_keys or profile.has_keys or has_a_role

    def _open(self, bucket: str, **options: Any) -> Bucket:
        return S3Store(bucket, **options)

    def _open_mark(self, bucket: str, key: str, **options: Any) -> Bucket:
        return S3Store(f"{bucket}/{quote(key)}", disable_bulk_delete=True, **options)
