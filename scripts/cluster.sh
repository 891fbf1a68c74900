#!/usr/bin/env bash
# A real Kubernetes cluster of several nodes, for machines that have root but no Docker engine.
#
#   cluster.sh up            start it, or mend the faults below; print what `env` prints
#   cluster.sh env           print the variables that point kubectl and helm at it
#   cluster.sh check         say what keeps this machine from running it, if anything
#   cluster.sh kubeconfig    print the path of its kubeconfig; fail if it is down
#   cluster.sh nodes         print the nodes' numbers
#   cluster.sh ctr [N] ARGS  run containerd's client on node-N, by default node-0
#   cluster.sh power-off N   end node-N and its pods, with no word to anyone
#   cluster.sh power-on N    start it again and wait until it is Ready
#   cluster.sh unplug N      cut node-N's network; its pods run on
#   cluster.sh plug N        mend that and wait until it is Ready
#   cluster.sh stop-api      kill the API server; etcd and the pods go on
#   cluster.sh start-api     start the API server again and wait until it is ready
#   cluster.sh down          stop it and remove all that it made
#
# `up` reads QND_NODES (3) and QND_NODE_GRACE, the seconds until a silent node is NotReady (12).
# Each node lives in its own network, mount, PID and cgroup namespaces and has no route out.
# node-0 also holds the control plane.
set -Eeuo pipefail

DIR=${QND_CLUSTER_DIR:-/tmp/qnd-cluster}
TOOLS=${QND_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/qnd/tools}/bin
NAME=qnd-cluster
NET=10.99.0
HOST_IP=$NET.1
API_IP=$NET.2
NODES=${QND_NODES:-3}
GRACE=${QND_NODE_GRACE:-12}
BUSYBOX=localhost/qnd-busybox:1
FAKE_GPUS=64
CONTROLLERS="cpu cpuacct cpuset memory devices freezer blkio pids systemd"
export PATH=$TOOLS:$PATH KUBECONFIG=$DIR/kubeconfig KUBECACHEDIR=$DIR/kubectl-cache
export NO_PROXY=$NET.0/24,127.0.0.1 no_proxy=$NET.0/24,127.0.0.1

fail() { echo "$*" >&2; exit 1; }

wait_for() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "timed out: $* (logs in $DIR/logs)"
    sleep 0.2
  done
}

nodes() { ls -v "$DIR/nodes"; }
address() { echo "$NET.$((2 + $1))"; }
pod_subnet() { echo "10.244.$((4 * $1)).0/22"; }
node_pid() { cat "$DIR/nodes/$1/pid" 2>/dev/null; }
is_running() { [ "$(ip netns identify "$(node_pid "$1")" 2>/dev/null)" = "$NAME-$1" ]; }
is_plugged() { [ -n "$(ip -n $NAME link show "port$1" master switch)" ]; }
is_up() { is_running 0 && [ -e "$DIR/ready" ]; }
require_up() { is_up || fail "the cluster is down: run '$0 up'"; }

require_node() {
  require_up
  [[ $1 =~ ^[0-9]+$ && -d $DIR/nodes/$1 ]] || fail "there is no node '$1': give one of $(nodes | xargs)"
}
require_spare() {
  require_node "$1"
  [ "$1" != 0 ] || fail "node-0 holds the control plane: take another node, or use stop-api"
}
require_running() { is_running "$1" || fail "node-$1 is off: run '$0 power-on $1'"; }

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
  local token options=(--cert-dir "$DIR/pki" --kubernetes-version "$(kubeadm version -o short)")
  kubeadm init phase certs all "${options[@]}" --apiserver-advertise-address $API_IP
  token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
  echo "$token,admin,admin,system:masters" >"$DIR/tokens.csv"
  install -m 600 /dev/stdin "$KUBECONFIG" <<YAML
apiVersion: v1
kind: Config
current-context: qnd
clusters:
- name: qnd
  cluster:
    server: https://$API_IP:6443
    certificate-authority-data: $(base64 -w0 "$DIR/pki/ca.crt")
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: qnd, context: {cluster: qnd, user: admin}}]
YAML
}

write_configs() {
  local home=$DIR/nodes/$1
  mkdir -p "$home/cni"
  cat >"$home/cni/10-bridge.conflist" <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$(pod_subnet "$1")"}}]}
JSON
  cat >"$home/containerd.toml" <<TOML
version = 2
root = "$home/containerd"
[grpc]
  address = "$home/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$BUSYBOX"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$home/cni"
  [plugins."io.containerd.grpc.v1.cri".registry.mirrors."$HOST_IP:5000"]
    endpoint = ["http://$HOST_IP:5000"]
TOML
  cat >"$home/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$home/containerd.sock
featureGates: {KubeletInUserNamespace: true}
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: false}
  x509: {clientCAFile: $DIR/pki/ca.crt}
authorization: {mode: AlwaysAllow}
clusterDNS: [$API_IP]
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
# It is renewed four times in this span, so a node is lost only after six missed heartbeats.
nodeLeaseDurationSeconds: $((GRACE * 2 / 3))
YAML
}

write_corefile() {
  # The cache is that of a stock cluster: tasks must cope with names that resolve late.
  cat >"$DIR/Corefile" <<COREFILE
.:53 {
  bind $API_IP
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG qnd
  }
  cache 30
}
COREFILE
}

# The switch is a bridge in a namespace of its own, so the machine's forwarding rules do not matter.
connect_switch() {
  ip netns add $NAME
  ip -n $NAME link add switch up type bridge
  ip link add $NAME up type veth peer name uplink netns $NAME
  ip -n $NAME link set uplink master switch up
  ip addr add $HOST_IP/24 dev $NAME
}

connect_node() {
  local space=$NAME-$1 other
  ip netns add "$space"
  # With a new hardware address, a node that is back would be unheard until its peers ask again.
  ip -n $NAME link add "port$1" up master switch type veth \
    peer name eth0 address "$(printf 02:00:0a:63:00:%02x "$1")" netns "$space"
  ip -n "$space" addr add "$(address "$1")/24" dev eth0
  ip -n "$space" link set eth0 up
  ip -n "$space" link set lo up
  for other in $(nodes); do
    [ "$other" = "$1" ] || ip -n "$space" route add "$(pod_subnet "$other")" via "$(address "$other")"
  done
}

# A kubelet builds its cgroup tree from what it takes for the root, so each gets a child of ours.
make_cgroups() {
  local controller parent n child
  for controller in $CONTROLLERS; do
    parent=/sys/fs/cgroup/$controller$(grep -E "[:,=]${controller}[:,]" /proc/self/cgroup | cut -d: -f3)
    for n in $(nodes); do
      child=$parent/$NAME-$n
      mkdir -p "$child"
      echo "$child" >>"$DIR/nodes/$n/cgroups"
      if [ "$controller" = cpuset ]; then
        cat "$parent/cpuset.cpus" >"$child/cpuset.cpus"
        cat "$parent/cpuset.mems" >"$child/cpuset.mems"
      fi
      # By default a whole node would get as much CPU as one kubectl beside it.
      if [ "$controller" = cpu ]; then echo $((1024 + 3072 / NODES)) >"$child/cpu.shares"; fi
    done
    # A control plane that waits behind TensorFlow would take healthy nodes for lost.
    if [ "$controller" = cpu ]; then
      child=$parent/$NAME-control
      mkdir -p "$child"
      echo "$child" >"$DIR/control-cgroup"
      echo 16384 >"$child/cpu.shares"
    fi
  done
}

isolate_mounts() {
  local home=$DIR/nodes/$1 path controller key
  mount --make-rprivate /
  mkdir -p /var/lib/cni /var/lib/kubelet "$home/kubelet" "$home/sysctl"
  for path in /run /var/log /var/lib/cni /sys/fs/cgroup; do mount -t tmpfs tmpfs $path; done
  mount --bind "$home/kubelet" /var/lib/kubelet
  for controller in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  # The kubelet writes these machine-wide settings at start; it gets private copies instead.
  for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat /proc/sys/$key >"$home/sysctl/${key//\//.}"
    mount --bind "$home/sysctl/${key//\//.}" /proc/sys/$key
  done
  mount --make-rshared /
}

start() { "$@" >>"$DIR/logs/$HOSTNAME/${1##*/}" 2>&1 & }

# Once killed, the API server stays away until start-api removes the marker.
supervise_api() {
  local pki=$DIR/pki api followers
  while :; do
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $API_IP \
      --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
      --token-auth-file "$DIR/tokens.csv" --authorization-mode RBAC \
      --service-account-issuer https://kubernetes.default.svc.cluster.local \
      --service-account-key-file "$pki/sa.pub" --service-account-signing-key-file "$pki/sa.key" \
      --kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" \
      --kubelet-client-key "$pki/apiserver-kubelet-client.key" \
      --kubelet-preferred-address-types InternalIP --service-cluster-ip-range 10.96.0.0/16 \
      --enable-admission-plugins OwnerReferencesPermissionEnforcement
    api=$!
    echo $api >"$DIR/api-pid"
    until kubectl get --raw /readyz >/dev/null || ! kill -0 $api; do sleep 0.2; done
    # shellcheck disable=SC2086  # The variable holds several words.
    start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
      --service-account-private-key-file "$pki/sa.key" --root-ca-file "$pki/ca.crt" \
      --node-monitor-grace-period "${GRACE}s" --node-monitor-period 1s \
      --flex-volume-plugin-dir "$DIR/flex" ${QND_CONTROLLER_MANAGER_FLAGS:-}
    followers=($!)
    start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
    followers+=($!)
    wait $api || true
    # A stock cluster's end too, with their Leases. Else the outage would count against the nodes.
    kill -KILL "${followers[@]}" || true
    touch "$DIR/api-stopped"
    while [ -e "$DIR/api-stopped" ]; do sleep 0.1; done
  done
}

control_plane() {
  echo $BASHPID >&3
  start etcd --data-dir /run/etcd --unsafe-no-fsync
  start supervise_api
  wait_for kubectl get --raw /readyz
  start coredns -conf "$DIR/Corefile"
  start "$(dirname "$0")/provision-volumes.sh" "$DIR/volumes"
  wait
}

node() {
  local home=$DIR/nodes/$1
  isolate_mounts "$1"
  HOSTNAME=node-$1
  hostname "$HOSTNAME"
  echo 1 >/proc/sys/net/ipv4/ip_forward
  [ "$1" != 0 ] || start control_plane
  exec 3>&-
  start containerd --config "$home/containerd.toml"
  wait_for test -S "$home/containerd.sock"
  until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done
  # Its heartbeats go before the node's pods.
  nice -n -10 kubelet --kubeconfig "$KUBECONFIG" --config "$home/kubelet.yaml" \
    --node-ip "$(address "$1")" --volume-plugin-dir "$DIR/flex" >"$DIR/logs/$HOSTNAME/kubelet" 2>&1 &
  wait_for is_registered "$1"
  start kube-proxy --kubeconfig "$KUBECONFIG" --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
  wait
}

boot() {
  local logs=$DIR/logs/node-$1 cgroup descriptor
  mkdir -p "$logs"
  [ ! -e "$logs/kubelet" ] || mv "$logs/kubelet" "$logs/kubelet.before"
  rm -f "$DIR/nodes/$1/containerd.sock"
  connect_node "$1"
  (
    while read -r cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$DIR/nodes/$1/cgroups"
    # The node must not hold on to a lock or a pipe of whoever started it.
    for descriptor in "/proc/$BASHPID/fd"/*; do
      descriptor=${descriptor##*/}
      if ((descriptor > 2)); then exec {descriptor}>&-; fi
    done
    # Inside, no path leads to the control plane's cgroup.
    exec 3>"$(cat "$DIR/control-cgroup")/cgroup.procs"
    exec ip netns exec "$NAME-$1" setsid unshare --mount --pid --uts --ipc --cgroup --fork \
      --mount-proc "$0" node "$1"
  ) </dev/null >>"$logs/node" 2>&1 &
  wait_for note_first_process $! "$1"
}

# Until it has become `unshare`, a child of the launcher is only one of its shell's commands.
note_first_process() {
  [ "$(cat "/proc/$1/comm")" = unshare ] && pgrep -P "$1" >"$DIR/nodes/$2/pid"
}

is_registered() { grep -q "Successfully registered node" "$DIR/logs/node-$1/kubelet"; }
heartbeat() { kubectl get lease "node-$1" -n kube-node-lease -o jsonpath='{.spec.renewTime}'; }
has_beaten_since() { local now; now=$(heartbeat "$1") && [ "$now" != "$2" ]; }

is_ready() {
  local state
  state=$(kubectl get node "node-$1" \
    -o jsonpath='{.status.conditions[?(@.type=="Ready")].status} {.spec.taints[*].key}')
  [[ $state == True* && $state != *node.kubernetes.io/@(unreachable|not-ready)* ]]
}

# A kubelet that registers sets what no device plugin vouches for to zero, so this follows each boot.
advertise_gpus() {
  local gpus="{\"nvidia.com/gpu\": \"$FAKE_GPUS\"}"
  wait_for is_registered "$1"
  kubectl patch node "node-$1" --subresource status --type merge \
    --patch "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}" >/dev/null
}

# The cable goes first, so that peers get silence and no reset.
power_off() {
  local pid
  ip -n $NAME link delete "port$1" 2>/dev/null || true
  # Ending the first process of a PID namespace ends every process in it.
  if is_running "$1"; then
    pid=$(node_pid "$1")
    kill -KILL "$pid"
    wait_for has_ended "$pid"
  fi
  ip netns delete "$NAME-$1" 2>/dev/null || true
}

# It gives up its namespaces first, but is a zombie or gone only after all the others.
has_ended() { [[ $(ps -o stat= -p "$1") == @(|Z*) ]]; }

power_on() {
  if ! is_running "$1"; then
    power_off "$1"
    boot "$1"
    advertise_gpus "$1"
  fi
  plug "$1"
}

unplug() { ip -n $NAME link set "port$1" nomaster; }

# Ready alone may date from before the fault.
plug() {
  local last
  last=$(heartbeat "$1")
  ip -n $NAME link set "port$1" master switch
  wait_for has_beaten_since "$1" "$last"
  wait_for is_ready "$1"
}

node_ctr() {
  nsenter --target "$(node_pid "$1")" --mount \
    ctr --address "$DIR/nodes/$1/containerd.sock" --namespace k8s.io "${@:2}"
}

# Serves as every pod's sandbox, and as a workload that starts at once.
load_busybox() {
  local container root applet n
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  install -D "$(command -v busybox)" "$root/bin/busybox"
  install -d -m 1777 "$root/tmp"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  buildah config --env PATH=/bin \
    --cmd "sh -c 'trap exit TERM INT; sleep 2147483647 & wait'" "$container"
  buildah commit --quiet --rm "$container" "oci-archive:$DIR/busybox.tar:$BUSYBOX"
  for n in $(nodes); do
    wait_for test -S "$DIR/nodes/$n/containerd.sock"
    node_ctr "$n" images import - <"$DIR/busybox.tar"
  done
}

mend() {
  local n
  [ ! -e "$DIR/api-stopped" ] || start_api
  for n in $(nodes); do
    if ! is_running "$n" || ! is_plugged "$n"; then power_on "$n"; fi
  done
}

up() {
  local n
  if is_up; then mend; return; fi
  check
  [[ $NODES =~ ^[1-9]$ ]] || fail "QND_NODES is '$NODES': give a number from 1 to 9"
  [[ $GRACE =~ ^[1-9][0-9]*$ && $GRACE -ge 6 ]] || fail "QND_NODE_GRACE is '$GRACE': give 6 or more seconds"
  down
  trap 'echo "failed: $BASH_COMMAND (logs in $DIR/logs)" >&2' ERR
  mkdir -m 700 "$DIR" "$DIR/logs"
  write_credentials >"$DIR/logs/credentials" 2>&1
  write_corefile
  for ((n = 0; n < NODES; n++)); do write_configs $n; done
  make_cgroups
  connect_switch
  for n in $(nodes); do boot "$n"; done
  load_busybox >/dev/null
  for n in $(nodes); do advertise_gpus "$n"; done
  for n in $(nodes); do wait_for is_ready "$n"; done
  wait_for kubectl get storageclass standard shared
  wait_for kubectl get serviceaccount default
  touch "$DIR/ready"
}

down() {
  [ -e "$DIR" ] || return 0
  [ -d "$DIR/logs" ] || fail "$DIR was not made by this script: set QND_CLUSTER_DIR to a new path"
  local n cgroup
  for n in $(nodes 2>/dev/null); do power_off "$n"; done
  while read -r cgroup; do
    [ ! -d "$cgroup" ] || wait_for find "$cgroup" -depth -type d -delete
  done < <(cat "$DIR"/nodes/*/cgroups "$DIR/control-cgroup" 2>/dev/null || true)
  ip link delete $NAME 2>/dev/null || true
  ip netns delete $NAME 2>/dev/null || true
  rm -rf "$DIR"
}

print_env() {
  echo "export KUBECONFIG=$KUBECONFIG PATH=$TOOLS:\$PATH"
  echo "export NO_PROXY=$API_IP,\${NO_PROXY:-} no_proxy=$API_IP,\${no_proxy:-}"
}

stop_api() {
  [ ! -e "$DIR/api-stopped" ] || return 0
  nsenter --target "$(node_pid 0)" --pid sh -c "kill -KILL $(cat "$DIR/api-pid")"
  wait_for test -e "$DIR/api-stopped"
}

start_api() {
  rm -f "$DIR/api-stopped"
  wait_for kubectl get --raw /readyz
}

case ${1:-} in
  check | down) "$1" ;;
  node) node "$2" ;;
  up) up; print_env ;;
  env) require_up; print_env ;;
  kubeconfig) require_up; echo "$KUBECONFIG" ;;
  nodes) require_up; nodes ;;
  ctr)
    shift
    [[ ${1:-} =~ ^[0-9]+$ ]] || set -- 0 "$@"
    require_node "$1"; require_running "$1"; node_ctr "$@" ;;
  power-off | power-on) require_spare "${2:-}"; "${1/-/_}" "$2" ;;
  unplug | plug) require_spare "${2:-}"; require_running "$2"; "$1" "$2" ;;
  stop-api) require_up; stop_api ;;
  start-api) require_up; start_api ;;
  *) sed -n '2,20s/^# \?//p' "$0" >&2; exit 2 ;;
esac
exit
