"""From the leader's line to `status.usage` and its advice."""

import dataclasses

import pytest

from qnd_api.planner.usage import advice
from qnd_api.progress import parse_line
from qnd_api.result import Result
from qnd_api.status import RoleUsage
from qnd_api.usage import UsageFigures, of_a_role, of_a_task
from qnd_cli.display import print_status

GI = 1 << 30
LINE = (
    "qnd: usage over 95 s: master cpu=1.62/2 memory=812Mi/4096Mi gpu=87% gpu_memory=9000Mi"
    " input=3% exchange=12%, ps cpu=0.20/0.1 memory=300Mi"
)


def test_the_line_is_written_as_it_is_read_and_travels_in_the_result():
    line = parse_line(f"12:00 {LINE}\r\n")

    assert str(line) == LINE
    assert line.roles["ps"] == UsageFigures(cpu=0.2, cpu_requested=0.1, peak_memory=300 << 20)
    assert Result.decode(Result(usage=line).encode()).usage == line


@pytest.mark.parametrize(
    "part",
    ["boss cpu=1 memory=1Mi", "ps cpu=nan memory=1Mi", f"ps cpu=1 memory={'9' * 30}Mi", "ps"],
)
def test_an_ill_formed_part_is_dropped(part):
    assert parse_line(f"qnd: usage over 1 s: {part}") is None
    assert list(parse_line(f"qnd: usage over 1 s: {part}, worker cpu=1 memory=1Mi").roles) == [
        "worker"
    ]


def test_a_tasks_trainers_add_up_and_a_roles_tasks_do_not():
    parts = [
        UsageFigures(cpu=1, peak_memory=10, gpu=0.5, input=0.25),
        UsageFigures(cpu=2, peak_memory=30, input=0.75),
    ]

    assert of_a_task(parts) == UsageFigures(cpu=3, peak_memory=40, gpu=0.5, input=0.5)
    assert of_a_role(parts) == UsageFigures(cpu=1.5, peak_memory=30, gpu=0.5, input=0.5)


@pytest.mark.parametrize(
    ("master", "worker", "said"),
    [
        ({}, {}, None),
        ({}, {"peak_memory": 15 * GI // 4}, "worker has used 3.8Gi of its 4Gi, and is killed"),
        ({"exchange": 0.7}, {"input": 0.6}, "worker waits for its input 60%"),
        ({"exchange": 0.7}, {"exchange": 0.6}, "60% of the time in the exchange"),
        ({"exchange": 0.7}, {"exchange": 0.1}, None),
        ({"gpu": 0.1, "input": 0.8}, {}, "waits for its input"),
        ({"gpu": 0.1}, {}, "master's GPU works 10% of the time"),
        ({"gpu": 0.9}, {}, None),
        ({"cpu": 0.6}, {"cpu": 0.9}, "worker uses 0.9 cores and requests 2: give --cpu 1"),
        ({"cpu": 0.6}, {}, None),
        ({"cpu": 1.9, "cpu_requested": 0.1}, {}, "uses 1.9 cores and requests 0.1: give --cpu 2"),
        ({"cpu": 0.1, "cpu_requested": 1}, {"cpu": 0.1, "cpu_requested": 1}, None),
        ({"peak_memory": GI}, {"peak_memory": GI // 2}, "1Gi and requests 4Gi: give --memory 2Gi"),
        ({"cpu": 4, "memory_requested": GI // 4}, {}, "give --cpu 4 --memory 5Gi"),
        ({"cpu": 9, "cpu_requested": None, "memory_requested": None}, {}, None),
    ],
)
def test_advice_comes_where_the_figures_are_clear(master, worker, said):
    usual = {"cpu": 1.8, "cpu_requested": 2, "peak_memory": 3 * GI, "memory_requested": 4 * GI}
    usage = {"master": RoleUsage(**usual | master), "worker": RoleUsage(**usual | worker)}

    text = advice(usage, {"worker": 4 * GI})

    assert said in text if said else text is None


def test_qnd_status_shows_each_role_beside_its_requests(capsys):
    roles = parse_line(LINE).roles.items()
    usage = {
        role: RoleUsage(**dataclasses.asdict(x), gpus_requested=2).to_json() for role, x in roles
    }
    metadata = {"name": "a", "namespace": "b", "creationTimestamp": "2026-01-01T00:00:00Z"}

    print_status({"metadata": metadata, "spec": {}, "status": {"usage": usage, "advice": "do so"}})

    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "Master uses: 1.62 of 2 cores, up to 812Mi of 4Gi, 87% of 2 GPUs, up to 8.8Gi on a GPU;"
        " waits 3% for input, 12% for exchange",
        "Ps uses: 0.20 of 0.1 cores, up to 300Mi",
        "Advice: do so",
    ]
