#!/usr/bin/env bash
# Installs what cluster.sh and the cluster tests need. For Debian, as root, with micromamba.
# QND_KUBERNETES and QND_HELM choose other versions, and QND_TOOLS another folder for them.
# QND_AZURITE=1 adds Azure's emulator, which takes long and needs npm.
set -euo pipefail

TOOLS=${QND_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/qnd/tools}
DEBIAN=(buildah busybox-static chromium conntrack containerd containernetworking-plugins
  dataset-fashion-mnist debootstrap iproute2 iptables make procps runc)
CONDA=(kubernetes-{server,node,client}="${QND_KUBERNETES:-1.34.3}"
  kubernetes-helm="${QND_HELM:-4}" etcd coredns minio-server)

install_debian() {
  local installed
  installed=$(dpkg-query -W -f '${db:Status-Status}\n' "${DEBIAN[@]}" 2>/dev/null | grep -cx installed || true)
  [ "$installed" != ${#DEBIAN[@]} ] || return 0
  # One unreachable source fails the update; the install says whether that mattered.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${DEBIAN[@]}" >/dev/null
}

install_conda() {
  [ "$(cat "$TOOLS/installed" 2>/dev/null)" != "${CONDA[*]}" ] || return 0
  command -v micromamba >/dev/null || { echo "micromamba is missing: install it first" >&2; exit 1; }
  local verb=create
  [ ! -d "$TOOLS/conda-meta" ] || verb=install
  micromamba $verb --quiet --yes --prefix "$TOOLS" --override-channels -c conda-forge "${CONDA[@]}"
  echo "${CONDA[*]}" >"$TOOLS/installed"
}

install_azurite() {
  [ -n "${QND_AZURITE:-}" ] && [ ! -x "$TOOLS/bin/azurite-blob" ] || return 0
  command -v npm >/dev/null || { echo "npm is missing: install Node.js first" >&2; exit 1; }
  npm install --global --prefix "$TOOLS" --ignore-scripts --no-audit --no-fund \
    --no-update-notifier --loglevel error azurite@3.37.0
}

install_conda &
install_debian
wait $!
install_azurite
