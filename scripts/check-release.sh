#!/usr/bin/env bash
# `make test-release`: what CI has no time for, on the oldest Kubernetes and Helm, with images that
# are pushed to a registry and pulled from it. TESTS picks some of it.
set -euo pipefail
cd "$(dirname "$0")/.."

export QND_KUBERNETES=${QND_KUBERNETES:-1.29} QND_HELM=${QND_HELM:-3}
export QND_TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/qnd/tools-$QND_KUBERNETES-$QND_HELM
# This machine's address on the cluster's switch. The nodes take it for a plain HTTP registry.
REGISTRY=10.99.0.1:5000

if scripts/cluster.sh kubeconfig >/dev/null 2>&1; then
  echo "this starts a cluster of its own: run 'scripts/cluster.sh down' first" >&2
  exit 1
fi
QND_AZURITE=1 scripts/install-cluster-tools.sh
folder=$(mktemp -d)
registry=
finish() {
  [ -z "$registry" ] || kill "$registry" || true
  scripts/cluster.sh down
  rm -rf "$folder"
}
trap finish EXIT
trap 'exit 143' INT TERM

# Only unpacked: installing the package would start a registry on every address of this machine.
(cd "$folder" && apt-get download -qq docker-registry && dpkg-deb --extract ./*.deb .)
scripts/cluster.sh up >/dev/null
cat >"$folder/registry.yaml" <<YAML
version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: $folder/blobs}}
http: {addr: "$REGISTRY"}
YAML
"$folder/usr/bin/docker-registry" serve "$folder/registry.yaml" 2>"$folder/log" &
registry=$!
printf '[[registry]]\nlocation = "%s"\ninsecure = true\n' $REGISTRY >"$folder/registries.conf"

export CONTAINERS_REGISTRIES_CONF=$folder/registries.conf QND_E2E_REGISTRY=$REGISTRY/ml
export NO_PROXY=10.99.0.0/24,${NO_PROXY:-} no_proxy=10.99.0.0/24,${no_proxy:-}
"$QND_TOOLS/bin/kubelet" --version
"$QND_TOOLS/bin/helm" version --short
# `make test` with TESTS is one run of pytest.
targets=(test-local test-cluster)
[ -z "${TESTS:-}" ] || targets=(test)
PYTEST_ADDOPTS=--release make --jobs --keep-going --output-sync "${targets[@]}"
