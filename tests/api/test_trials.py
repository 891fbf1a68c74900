"""The planner draws a trial's values, prunes it, and keeps a result's metrics as they are."""

import math

import pytest

from qnd_api.launch import Launcher, leader_container
from qnd_api.metrics import MetricsSource
from qnd_api.progress import EvaluationLine, ProgressLine, parse_line
from qnd_api.result import Result
from qnd_api.status import Phase
from world import World

LEADER = "master-0"
SEARCH = [
    {"name": "--rate", "low": 1e-5, "high": 1.0, "log": True},
    {"name": "depth", "low": 1, "high": 4, "integer": True},
    {"name": "env:KIND", "values": ["a", "[1,2]"]},
]


class Lab:
    def __init__(self, goal="min:loss", **sweep):
        self.sweep, self.worlds = {"name": "s", "maxParallel": 2, "goal": goal, **sweep}, []

    def start(self, **spec):
        world = World(sweep=self.sweep, command=["python", "train.py"], **spec)
        world.job.metadata.name = f"s-{len(self.worlds):02}"
        world.siblings = lambda: [each.job for each in self.worlds if each is not world]
        self.worlds.append(world)
        world.settle()
        return world


def values(world):
    return {each.name: each.value for each in world.job.assignments}


def finish(world, **metrics):
    world.exit(LEADER, 0, result=Result.decode(Result(step=9, metrics=metrics).encode()))
    world.settle()


def validate(world, epoch, loss, steps=10):
    source = MetricsSource(fit=1, epoch=epoch, data="validation")
    line = EvaluationLine(step=epoch * steps, metrics={"loss": loss}, source=source)
    world.change(LEADER, evaluation=parse_line(str(line)))
    world.settle()


def test_a_search_closes_in_on_the_best_through_failures_and_divergence():
    lab, distances = Lab(search=SEARCH), []
    for number in range(30):
        world = lab.start()
        rate = float(values(world)["rate"])
        distances.append(abs(math.log10(rate) + 3))
        if number % 7 == 3:
            world.exit(LEADER, 1)
            world.settle()
        else:
            finish(world, loss=math.nan if rate > 0.1 else distances[-1])

    # Drawn at random, half would be over 1.25 away.
    assert sorted(distances[15:])[7] < 1
    assert {values(each)["depth"] for each in lab.worlds} <= set("1234")
    assert len({tuple(values(each).values()) for each in lab.worlds}) == 30


def test_a_small_space_is_not_drawn_twice_even_while_its_trials_run():
    lab = Lab(search=[{"name": "x", "values": list("abcd")}])

    assert sorted(values(lab.start())["x"] for _ in range(4)) == list("abcd")


def test_a_trial_keeps_its_values_through_a_preemption_and_its_tasks_get_them():
    lab = Lab(search=SEARCH)
    world = lab.start(set=["depth=9"])
    drawn = values(world)
    finish(lab.start(), loss=1)

    world.evict(LEADER)
    world.settle(60)

    assert (world.status.attempt, values(world), drawn["depth"]) == (2, drawn, "9")
    launcher = Launcher(world.job, address_of=str, output_dir="/output")
    task = launcher.complete(
        leader_container(world.job.spec), world.job.spec.leader, result_file=""
    )
    assert task["command"] == ["python", "-m", "qnd.script", "train.py"]
    assert task["args"][0] == f"--rate={drawn['rate']}"
    assert {"name": "KIND", "value": drawn["KIND"]} in task["env"]


@pytest.mark.parametrize(
    ("completed", "prune", "loss", "reason"),
    [
        (3, True, 2.5, "Pruned"),
        (3, True, math.nan, "Pruned"),
        (3, True, 1.5, "Running"),
        (2, True, 9, "Running"),
        (3, None, 9, "Running"),
    ],
)
def test_a_trial_behind_the_median_of_its_epoch_is_pruned(completed, prune, loss, reason):
    lab = Lab(prune=prune)
    for number in range(completed):
        validate(world := lab.start(), 1, 1 + number)
        finish(world, loss=0)

    validate(world := lab.start(runPolicy={"cleanPodPolicy": "None"}), 1, loss, steps=77)

    assert (world.status.reason == "Pruned") == (reason == "Pruned")
    assert world.status.phase == ("Succeeded" if reason == "Pruned" else "Running")
    assert any(task.running for task in world.tasks.values()) == (reason == "Running")


def test_pruned_trials_count_so_that_the_median_is_not_that_of_the_best_alone():
    lab = Lab(prune=True)
    for loss in (1, 2, 3):
        validate(world := lab.start(), 1, loss)
        finish(world, loss=0)

    for loss in (8, 9, 2.5, 3.5):
        validate(lab.start(), 1, loss)

    assert [each.status.reason == "Pruned" for each in lab.worlds[3:]] == [True, True, False, True]


def test_a_pruned_trial_shows_the_step_at_which_it_stopped():
    world = Lab().start()
    world.status.phase, world.status.reason = Phase.SUCCEEDED, "Pruned"
    world.reconcile()

    world.exit(LEADER, 143, result=Result(step=12, checkpoint=12))
    world.reconcile()

    assert (world.status.progress.step, world.status.checkpoint_step) == (12, 12)


def test_a_goal_that_no_result_has_fails_the_sweep_before_it_has_cost_more():
    lab = Lab(goal="max:acuracy", search=SEARCH)
    finish(first := lab.start(), accuracy=0.9)

    second = lab.start()

    assert "no metric acuracy (it has accuracy)" in first.status.message
    assert (first.status.phase, second.status.phase, second.tasks) == ("Failed", "Failed", {})


def test_a_nan_shows_in_a_status_that_comes_to_rest():
    world = World.running()
    result = Result(step=9, loss=math.nan, metrics={"loss": math.nan, "x": -math.inf})
    world.exit(LEADER, 0, result=Result.decode(result.encode()))

    world.settle()

    stored = world.status.to_json()
    assert stored["metrics"] == {"loss": "NaN", "x": "-Infinity"}
    assert (stored["progress"]["loss"], world.status.has_diverged) == ("NaN", True)
    assert stored["message"] == "finished at step 9, with a training loss of NaN"


def test_an_earlier_models_figures_do_not_outlast_a_result_that_has_none():
    world = World.running()
    world.change(LEADER, progress=ProgressLine(step=5, loss=0.3))
    validate(world, 1, 0.4)
    result = Result(step=20, metrics_source=MetricsSource())

    world.exit(LEADER, 0, result=Result.decode(result.encode()))
    world.settle()

    assert (world.status.metrics, world.status.progress.loss) == (None, None)


def test_what_the_leader_reports_joins_an_evaluators_metrics():
    world = World.running(evaluators=1)
    own = Result(step=9, metrics={"f1": 0.7}, metrics_source=MetricsSource(reported=("f1",)))
    world.exit(LEADER, 0, result=own)
    world.exit("evaluator-0", 0, result=Result(step=9, metrics={"loss": 0.5}))

    world.settle()

    assert world.status.metrics == {"f1": 0.7, "loss": 0.5}
