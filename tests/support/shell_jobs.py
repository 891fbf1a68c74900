"""Jobs whose tasks are busybox shells that a test tells how to end."""

from cluster import wait_until

# It logs what appears in /output/say, and exits with the code that appears in /output/exit.
# If /output/hold exists, a stop waits for that file to go, as a master's save would.
OBEDIENT = """
    trap 'echo stopping; while [ -e /output/hold ]; do sleep 0.1; done; exit 143' TERM
    echo "qnd: step=1 steps=9 loss=0.5"
    until [ -s /output/exit ]; do
        [ -s /output/say ] && cat /output/say && rm /output/say
        sleep 0.2
    done
    echo "last words"
    exit "$(cat /output/exit)"
"""
CLUSTER = {"ps": {"replicas": 1}, "worker": {"replicas": 1}}
TASKS = {"master-0", "ps-0", "worker-0"}


class ShellJob:
    def __init__(self, namespace, name="job", script=OBEDIENT, **spec):
        self.namespace, self.name = namespace, name
        namespace.apply_shell_job(name, script, **spec)

    @property
    def status(self):
        return self.namespace.status(self.name)

    def pods(self):
        pods = self.namespace.pods(self.name)
        return {name.removeprefix(f"{self.name}-"): pod for name, pod in pods.items()}

    def uids(self):
        return {task: pod["metadata"]["uid"] for task, pod in self.pods().items()}

    def stopping(self):
        return {t for t, pod in self.pods().items() if "deletionTimestamp" in pod["metadata"]}

    def wait(self, **fields):
        """The status, once it has these values."""

        def reached():
            status = self.status
            if fields.items() <= status.items():
                return status
            assert "phase" in fields or status.get("phase") != "Failed", status
            return None

        return wait_until(reached, f"{self.name} to have {fields}")

    def running(self, **fields):
        """The pods' UIDs, once all are up."""
        self.wait(phase="Running", reason="Training", **fields)
        return self.uids()

    def replaced_since(self, before, **fields):
        return {task for task, uid in self.running(**fields).items() if before.get(task) != uid}

    def shell(self, task, script):
        # The task may take the shell with it before the shell has reported back.
        words = ["exec", f"{self.name}-{task}", "--", "sh", "-c", script]
        self.namespace.kubectl(*words, check=False)

    def exit(self, task, code):
        self.shell(task, f"echo {code} >/output/exit")

    def delete(self, task, *options):
        self.namespace.kubectl("delete", "pod", f"{self.name}-{task}", "--wait=false", *options)

    def evict(self, task):
        self.namespace.evict(f"{self.name}-{task}")

    def edit(self, **spec):
        self.namespace.patch("qnd", self.name, {"spec": spec})

    def events(self):
        events = self.namespace.list("events")
        own = [event for event in events if event["involvedObject"]["kind"] == "TFQndJob"]
        own.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [event["reason"] for event in own if event["involvedObject"]["name"] == self.name]
