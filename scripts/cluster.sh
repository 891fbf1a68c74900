#!/usr/bin/env bash
# A real one-node Kubernetes cluster for machines that have root but no Docker engine.
#
#   cluster.sh up           start it unless it runs; print what `env` prints
#   cluster.sh env          print the variables that point kubectl and helm at it
#   cluster.sh check        say what keeps this machine from running it, if anything
#   cluster.sh kubeconfig   print the path of its kubeconfig; fail if it is down
#   cluster.sh ctr ARGS     run containerd's client on the node
#   cluster.sh stop-api     kill the API server; etcd and the pods go on
#   cluster.sh start-api    start the API server again and wait until it is ready
#   cluster.sh down         stop it and remove all that it made
#
# The node lives in its own network, mount, PID and cgroup namespaces and has no route out.
set -Eeuo pipefail

DIR=${QND_CLUSTER_DIR:-/tmp/qnd-cluster}
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/qnd/tools/bin
NAME=qnd-node
HOST_IP=10.99.0.1
NODE_IP=10.99.0.2
BUSYBOX=localhost/qnd-busybox:1
FAKE_GPUS=64
CONTROLLERS="cpu cpuacct cpuset memory devices freezer blkio pids systemd"
export PATH=$TOOLS:$PATH KUBECONFIG=$DIR/kubeconfig KUBECACHEDIR=$DIR/kubectl-cache
export NO_PROXY=$NODE_IP,127.0.0.1 no_proxy=$NODE_IP,127.0.0.1

fail() { echo "$*" >&2; exit 1; }

wait_for() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "timed out: $* (logs in $DIR/log)"
    sleep 0.1
  done
}

node_pid() { cat "$DIR/pid" 2>/dev/null; }
is_running() { [ "$(ip netns identify "$(node_pid)" 2>/dev/null)" = $NAME ]; }
is_up() { is_running && [ -e "$DIR/ready" ]; }
require_up() { is_up || fail "the cluster is down: run '$0 up'"; }

check() {
  [ "$(id -u)" = 0 ] || fail "the Docker-free cluster needs root"
  [ -d /sys/fs/cgroup/memory ] || fail "the Docker-free cluster needs cgroup v1"
  local program
  for program in buildah busybox conntrack containerd coredns debootstrap etcd helm ip iptables \
    kube-apiserver kubeadm kubectl kubelet runc /usr/lib/cni/bridge; do
    command -v $program >/dev/null || fail "$program is missing: run scripts/install-cluster-tools.sh"
  done
}

write_credentials() {
  local certificate token
  for certificate in ca apiserver apiserver-kubelet-client; do
    kubeadm init phase certs $certificate --config /dev/stdin <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NODE_IP}
nodeRegistration: {name: node-0, criSocket: "unix://$DIR/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
certificatesDir: $DIR/pki
encryptionAlgorithm: ECDSA-P256
YAML
  done
  kubeadm init phase certs sa --cert-dir "$DIR/pki"
  token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
  echo "$token,admin,admin,system:masters" >"$DIR/tokens.csv"
  install -m 600 /dev/stdin "$KUBECONFIG" <<YAML
apiVersion: v1
kind: Config
current-context: qnd
clusters:
- name: qnd
  cluster:
    server: https://$NODE_IP:6443
    certificate-authority-data: $(base64 -w0 "$DIR/pki/ca.crt")
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: qnd, context: {cluster: qnd, user: admin}}]
YAML
}

write_configs() {
  mkdir "$DIR/cni"
  cat >"$DIR/cni/10-bridge.conflist" <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/22"}}]}
JSON
  cat >"$DIR/containerd.toml" <<TOML
version = 2
root = "$DIR/containerd"
[grpc]
  address = "$DIR/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$BUSYBOX"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$DIR/cni"
TOML
  cat >"$DIR/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$DIR/containerd.sock
featureGates: {KubeletInUserNamespace: true}
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: false}
  x509: {clientCAFile: $DIR/pki/ca.crt}
authorization: {mode: AlwaysAllow}
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
maxPods: 250
# No pod waits for a rate limit, or behind another pod's hopeless pull.
kubeAPIQPS: 500
kubeAPIBurst: 1000
eventRecordQPS: 0
registryPullQPS: 0
serializeImagePulls: false
nodeStatusUpdateFrequency: 4s
YAML
  # The cache is that of a stock cluster: tasks must cope with names that resolve late.
  cat >"$DIR/Corefile" <<COREFILE
.:53 {
  bind $NODE_IP
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG qnd
  }
  cache 30
}
COREFILE
}

connect_network() {
  ip netns add $NAME
  ip link add $NAME type veth peer name eth0 netns $NAME
  ip addr add $HOST_IP/30 dev $NAME
  ip link set $NAME up
  ip -n $NAME addr add $NODE_IP/30 dev eth0
  ip -n $NAME link set eth0 up
  ip -n $NAME link set lo up
}

# The kubelet builds its cgroup tree from what it takes for the root, so give it a child of ours.
enter_child_cgroups() {
  local controller parent
  for controller in $CONTROLLERS; do
    parent=/sys/fs/cgroup/$controller$(grep -E "[:,=]${controller}[:,]" /proc/self/cgroup | cut -d: -f3)
    mkdir -p "$parent/$NAME"
    echo "$parent/$NAME" >>"$DIR/cgroups"
    if [ "$controller" = cpuset ]; then
      cat "$parent/cpuset.cpus" >"$parent/$NAME/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$NAME/cpuset.mems"
    fi
    # By default the whole node would get as much CPU as one kubectl beside it.
    if [ "$controller" = cpu ]; then echo 4096 >"$parent/$NAME/cpu.shares"; fi
    echo $BASHPID >"$parent/$NAME/cgroup.procs"
  done
}

isolate_mounts() {
  local path controller key
  mount --make-rprivate /
  mkdir -p /var/lib/cni /var/lib/kubelet "$DIR/kubelet" "$DIR/sysctl"
  for path in /run /var/log /var/lib/cni /sys/fs/cgroup; do mount -t tmpfs tmpfs $path; done
  mount --bind "$DIR/kubelet" /var/lib/kubelet
  for controller in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  # The kubelet writes these machine-wide settings at start; it gets private copies instead.
  for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat /proc/sys/$key >"$DIR/sysctl/${key//\//.}"
    mount --bind "$DIR/sysctl/${key//\//.}" /proc/sys/$key
  done
  mount --make-rshared /
}

start() { "$@" >>"$DIR/log/$1" 2>&1 & }

# Once killed, the API server stays away until start-api removes the marker.
supervise_api() {
  local pki=$DIR/pki
  while :; do
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_IP \
      --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
      --token-auth-file "$DIR/tokens.csv" --authorization-mode RBAC \
      --service-account-issuer https://kubernetes.default.svc.cluster.local \
      --service-account-key-file "$pki/sa.pub" --service-account-signing-key-file "$pki/sa.key" \
      --kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" \
      --kubelet-client-key "$pki/apiserver-kubelet-client.key" \
      --kubelet-preferred-address-types InternalIP --service-cluster-ip-range 10.96.0.0/16 \
      --enable-admission-plugins OwnerReferencesPermissionEnforcement
    echo $! >"$DIR/api-pid"
    wait $! || true
    touch "$DIR/api-stopped"
    while [ -e "$DIR/api-stopped" ]; do sleep 0.1; done
  done
}

# A dynamic provisioner: each claim of our class gets a fresh folder once a pod needs it.
provision_volumes() {
  local uid namespace name class size mode node volume
  local fields='{.metadata.uid};{.metadata.namespace};{.metadata.name};{.spec.storageClassName};'
  fields+='{.spec.resources.requests.storage};{.spec.accessModes};'
  fields+='{.metadata.annotations.volume\.kubernetes\.io/selected-node};{.spec.volumeName}{"\n"}'
  while :; do
    kubectl get persistentvolumeclaims --all-namespaces --watch -o jsonpath="$fields" |
      while IFS=';' read -r uid namespace name class size mode node volume; do
        [[ $class == standard && -n $node && -z $volume ]] || continue
        # fsGroup does not apply to hostPath volumes.
        install -d -m 777 "$DIR/volumes/$uid"
        kubectl create --validate=false -f - <<YAML || true
apiVersion: v1
kind: PersistentVolume
metadata: {name: pvc-$uid}
spec:
  storageClassName: standard
  capacity: {storage: "$size"}
  accessModes: $mode
  claimRef: {namespace: "$namespace", name: "$name", uid: "$uid"}
  hostPath: {path: $DIR/volumes/$uid}
YAML
      done || true
    sleep 0.5
  done
}

node() {
  isolate_mounts
  hostname node-0
  echo 1 >/proc/sys/net/ipv4/ip_forward
  start etcd --data-dir /run/etcd --unsafe-no-fsync
  start containerd --config "$DIR/containerd.toml"
  start supervise_api
  wait_for kubectl get --raw /readyz
  # shellcheck disable=SC2086  # The variable holds several words.
  start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file "$DIR/pki/sa.key" --root-ca-file "$DIR/pki/ca.crt" \
    --flex-volume-plugin-dir "$DIR/flex" ${QND_CONTROLLER_MANAGER_FLAGS:-}
  start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
  start kubelet --kubeconfig "$KUBECONFIG" --config "$DIR/kubelet.yaml" --node-ip $NODE_IP \
    --volume-plugin-dir "$DIR/flex"
  start coredns -conf "$DIR/Corefile"
  start provision_volumes
  wait_for kubectl get node node-0
  start kube-proxy --kubeconfig "$KUBECONFIG" --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
  wait
}

node_ctr() {
  nsenter --target "$(node_pid)" --mount ctr --address "$DIR/containerd.sock" --namespace k8s.io "$@"
}

# Serves as every pod's sandbox, and as a workload that starts at once.
load_busybox() {
  local container root applet
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  install -D "$(command -v busybox)" "$root/bin/busybox"
  install -d -m 1777 "$root/tmp"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  buildah config --env PATH=/bin \
    --cmd "sh -c 'trap exit TERM INT; sleep 2147483647 & wait'" "$container"
  buildah commit --quiet --rm "$container" "oci-archive:$DIR/busybox.tar:$BUSYBOX"
  wait_for test -S "$DIR/containerd.sock"
  node_ctr images import - <"$DIR/busybox.tar"
}

furnish() {
  kubectl create -f - <<YAML
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: tfqnd.dev/host-path
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
YAML
  kubectl patch node node-0 --subresource status --type merge \
    --patch "{\"status\": {\"capacity\": {\"nvidia.com/gpu\": \"$FAKE_GPUS\"}}}"
}

up() {
  is_up && return
  check
  down
  trap 'echo "failed: $BASH_COMMAND (logs in $DIR/log)" >&2' ERR
  mkdir -m 700 "$DIR" "$DIR/log"
  write_credentials >"$DIR/log/credentials" 2>&1
  write_configs
  connect_network
  (
    enter_child_cgroups
    exec ip netns exec $NAME setsid unshare --mount --pid --uts --ipc --cgroup --fork --mount-proc \
      "$0" node
  ) </dev/null >"$DIR/log/node" 2>&1 &
  wait_for pgrep -P $!
  pgrep -P $! >"$DIR/pid"
  load_busybox >/dev/null
  wait_for kubectl wait --for condition=Ready node/node-0 --timeout 1s
  furnish >/dev/null
  wait_for kubectl get serviceaccount default
  touch "$DIR/ready"
}

down() {
  [ -e "$DIR" ] || return 0
  [ -d "$DIR/log" ] || fail "$DIR was not made by this script: set QND_CLUSTER_DIR to a new path"
  local pid cgroup
  # Ending the first process of a PID namespace ends every process in it.
  if is_running; then
    pid=$(node_pid)
    kill -KILL "$pid"
    wait_for test ! -e "/proc/$pid/ns/net"
  fi
  if [ -e "$DIR/cgroups" ]; then
    while read -r cgroup; do
      [ ! -d "$cgroup" ] || wait_for find "$cgroup" -depth -type d -delete
    done <"$DIR/cgroups"
  fi
  ip link delete $NAME 2>/dev/null || true
  ip netns delete $NAME 2>/dev/null || true
  rm -rf "$DIR"
}

print_env() {
  echo "export KUBECONFIG=$KUBECONFIG PATH=$TOOLS:\$PATH"
  echo "export NO_PROXY=$NODE_IP,\${NO_PROXY:-} no_proxy=$NODE_IP,\${no_proxy:-}"
}

stop_api() {
  [ ! -e "$DIR/api-stopped" ] || return 0
  nsenter --target "$(node_pid)" --pid sh -c "kill -KILL $(cat "$DIR/api-pid")"
  wait_for test -e "$DIR/api-stopped"
}

start_api() {
  rm -f "$DIR/api-stopped"
  wait_for kubectl get --raw /readyz
}

case ${1:-} in
  check | down | node) "$1" ;;
  up) up; print_env ;;
  env) require_up; print_env ;;
  kubeconfig) require_up; echo "$KUBECONFIG" ;;
  ctr) require_up; node_ctr "${@:2}" ;;
  stop-api) require_up; stop_api ;;
  start-api) require_up; start_api ;;
  *) sed -n '2,13s/^# \?//p' "$0" >&2; exit 2 ;;
esac
exit
