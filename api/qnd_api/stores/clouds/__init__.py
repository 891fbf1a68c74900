"""All that differs between the clouds: where the keys are, and the words of a refusal."""

from qnd_api.stores.clouds.aws import Aws
from qnd_api.stores.clouds.azure import Azure
from qnd_api.stores.clouds.base import Cloud
from qnd_api.stores.clouds.google import Google

BY_SCHEME: dict[str, type[Cloud]] = {cloud.SCHEME: cloud for cloud in (Aws, Google, Azure)}
