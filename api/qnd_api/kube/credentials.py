"""Finds the API server and logs in as kubectl does: by a kubeconfig, or as the pod that runs it."""

import os
import ssl
import time
from pathlib import Path

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, kube_config, load_incluster_config

from qnd_api.errors import Error

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# Asking costs half as much as a request. A token is renewed minutes before it expires.
_TOKEN_SECONDS = 5


class NoClusterError(Error):
    def __init__(self, cause: str, advice: str = "check it, and --context") -> None:
        self.cause = " ".join(cause.split())
        super().__init__(f"no cluster: {self.cause}; {advice}")


class Credentials:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self.config = Configuration()
        paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        try:
            if any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
                merged = kube_config.KubeConfigMerger(paths).config
                loader = kube_config.KubeConfigLoader(merged, context, config_base_path=None)
                loader.load_and_set(self.config)
                self.namespace = str(
                    loader.current_context["context"].get("namespace") or "default"
                )
            elif not kubeconfig and _POD_NAMESPACE.exists():
                load_incluster_config(self.config)
                self.namespace = _POD_NAMESPACE.read_text().strip()
            else:
                raise NoClusterError(
                    f"{paths} does not exist", "give --kubeconfig, or use `qnd run`"
                )
            self.ssl_context = _ssl_context(self.config)
        except (ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
            raise NoClusterError(f"cannot use {paths} ({error})") from None
        self.server: str = self.config.host.rstrip("/")
        self.server_name: str | None = self.config.tls_server_name
        self._headers: dict[str, str] = {}
        self._ask_at = 0.0

    def headers(self) -> dict[str, str]:
        """Asked for each request, since tokens rotate."""
        if time.monotonic() >= self._ask_at:
            token = self.config.get_api_key_with_prefix("BearerToken")
            self._headers = {"Authorization": token} if token else {}
            self._ask_at = time.monotonic() + _TOKEN_SECONDS
        return self._headers


def _ssl_context(config: Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    # From Python 3.13 it would refuse older clusters' certificates, which lack key identifiers.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    if not config.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
