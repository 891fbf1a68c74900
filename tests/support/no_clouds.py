"""Whatever a test does with a store's URL, no client looks for a cloud or a metadata address."""

import os

from qnd_api import stores

_HOST = "127.0.0.1:9"
NOWHERE = f"http://{_HOST}"
_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_METADATA_ENDPOINT": NOWHERE,
    "CLOUDSDK_AUTH_ACCESS_TOKEN": "none",
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "GCE_METADATA_HOST": _HOST,
    "GCE_METADATA_IP": _HOST,
    "GCE_METADATA_ROOT": _HOST,
    "AZURE_STORAGE_ACCOUNT": "none",
    "AZURE_STORAGE_KEY": "bm9uZQ==",
    "AZURE_STORAGE_SERVICE_ENDPOINT": NOWHERE,
    "AZURE_AUTHORITY_HOST": NOWHERE,
    "AZURE_MSI_ENDPOINT": NOWHERE,
    "IDENTITY_ENDPOINT": NOWHERE,
}
# Nor does any find the keys of whoever runs the tests.
_PLACES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR")


def keep_away():
    for name in list(filter(stores.is_setting, os.environ)):
        del os.environ[name]
    os.environ.update(_VARIABLES | dict.fromkeys(_PLACES, os.devnull))
