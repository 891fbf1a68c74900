"""Object storage, for the trainer, its pods and the command alike.

This module only knows URLs and the names of variables, so that importing it loads no client.
"""

SCHEMES = ("s3://", "gs://", "az://")
MODULE = __name__
# In an output: code that is too large for a ConfigMap.
CODE_FOLDER = ".qnd-code"
# What the variables of each scheme's cloud begin with.
PREFIXES = {
    "s3://": ("AWS_",),
    "gs://": ("GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_"),
    "az://": ("AZURE_",),
}
SECRET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("GOOGLE_SERVICE_ACCOUNT_KEY", "CLOUDSDK_AUTH_ACCESS_TOKEN"),
    *("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_CLIENT_SECRET"),
)


def is_url(path: str | None) -> bool:
    return bool(path and path.startswith(SCHEMES))


def is_setting(variable: str) -> bool:
    return any(map(variable.startswith, PREFIXES.values()))


def scheme_of(url: str) -> str:
    """With its `://`."""
    return "".join(url.partition("://")[:2])


def split(url: str) -> tuple[str, str]:
    """The bucket and the key. As in a path, doubled and trailing slashes mean nothing."""
    bucket, _, key = url.removeprefix(scheme_of(url)).partition("/")
    return bucket, "/".join(part for part in key.split("/") if part not in ("", "."))


def root_of(url: str) -> str:
    return scheme_of(url) + split(url)[0]


def join(url: str, *names: str) -> str:
    return scheme_of(url) + "/".join(split("/".join([url, *names]))).rstrip("/")


def relative(url: str, folder: str) -> str:
    return url.removeprefix(f"{join(folder)}/")
