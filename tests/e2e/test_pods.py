"""What a task finds when it starts, seen from inside real pods."""

import json

from cluster import wait_until

AWKWARD = ["{{ 7 * 7 }}", '"\nkind: x', "007", "\u2028\U0001f600", "a: b # c", "$(UNSET)"]


def test_a_task_gets_its_flags_its_peers_its_data_and_the_users_words(namespace, tmp_path):
    (tmp_path / "rows.txt").write_text("one row\n")
    namespace.create_claim("rows", tmp_path)
    script = """
        printf '%s\\0' "$TF_CONFIG" "$GREETING" "$(cat /data/rows.txt)" "$@"
        touch /data/new 2>/dev/null && exit 1
        grep -q '^tmpfs /dev/shm' /proc/mounts || exit 2
        [ -e /var/run/secrets/kubernetes.io ] && exit 3
        case $(hostname) in *-ps-0) exec nc -l -p 2222 </dev/null >/dev/null;; esac
        until nc "look-ps-0.look.$NAMESPACE.svc" 2222 </dev/null 2>/dev/null; do sleep 0.2; done
        touch /output/written"""
    namespace.apply_job(
        "look",
        image=namespace.cluster.busybox_image,
        command=["sh", "-c", script, "sh"],
        args=[*AWKWARD, "$(GREETING)"],
        env=[
            {"name": "GREETING", "value": "{{ hello }}"},
            {"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        ],
        data=[{"claimName": "rows", "mountPath": "/data"}],
        master={"resources": {"limits": {"cpu": 1.5}, "requests": {"cpu": "10m"}}},
        ps={"replicas": 1},
    )
    namespace.wait_for_job("look", "Succeeded")

    config, greeting, row, *args, _ = namespace.logs("look-master-0").split("\0")
    master, ps = (f"look-{task}.look.{namespace.name}.svc:2222" for task in ("master-0", "ps-0"))
    assert json.loads(config)["cluster"] == {"chief": [master], "ps": [ps]}
    assert (greeting, row) == ("{{ hello }}", "one row")
    assert args == [
        *(*AWKWARD, "{{ hello }}", f"--master_host={master}", f"--ps_hosts={ps}"),
        *("--task_type=master", "--task_index=0", "--output_dir=/output", "--num_cores=2"),
    ]
    header, row = namespace.kubectl("get", "qnd").splitlines()
    assert header.split() == [
        "NAME",
        "PHASE",
        "READY",
        "STEP",
        "LOSS",
        "RESTARTS",
        "AGE",
        "MESSAGE",
    ]
    assert row.split()[:2] == ["look", "Succeeded"]

    policy = namespace.get("networkpolicy", "look")["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    namespace.kubectl("delete", "qnd", "look", "--cascade=foreground")
    wait_until(
        lambda: not namespace.list("pods,services,networkpolicies"), "the job's objects to go"
    )
    assert namespace.get("pvc", "look-output")["status"]["phase"] == "Bound"


def test_code_becomes_the_working_directory(namespace):
    namespace.kubectl("create", "configmap", "code", "--from-literal=main.sh=echo from $PWD")
    namespace.apply_shell_job("coded", "sh main.sh", code={"configMapName": "code"})
    namespace.wait_for_job("coded", "Succeeded")
    assert namespace.logs("coded-master-0") == "from /workspace\n"
