"""A job in virtual time: the real `Rounds`, `Views` and `history`, and a model of all that has I/O.

`SimulatedPod` follows `supervisor/main_loop.py`, and `SimulatedTrainer` follows `Group` and
`state_transfer`. Each does its next thing only by chance, which gives all the delays.
"""

import itertools
import random
from collections import Counter, deque
from dataclasses import replace

from qnd.contracts.membership import MemberState, Standing, View
from qnd.distributed import history
from qnd.distributed.forming import PATIENCE_SECONDS, neighbours
from qnd.distributed.history import History
from qnd.supervisor.membership import SILENCE_SECONDS
from qnd.supervisor.reports import Report
from qnd.supervisor.rounds import Rounds
from qnd_api import exit_codes

LEADER = "master-0"
KILLED = 137
# No supervisor that is in touch takes longer to do its next thing.
MAX_LAG_SECONDS = 1.5


class SimulatedTrainer:
    def __init__(self, job, pod, order):
        self.job, self.pod, self.task = job, pod, pod.task
        self.round, self.address, self.told = order.round, order.addresses[pod.task], order.view
        self.state, self.running, self.exit_code = MemberState(), True, None
        # Nothing that it did can have been taken for a fault.
        self.is_blameless = not job.is_troubled(pod)
        # The model: the steps that it has applied, and the members that it has seen go.
        self.steps, self.gone = job.checkpoint, frozenset()
        self.holds_state = False
        self.history = self.last_sum = self.view = self.wanted = None
        self.ring = self.forming = self.summing = self.donor = None
        self.outcomes, self.seen, self.askers = deque(), [], []

    def exit(self, code):
        """With no code, its supervisor has ended it."""
        if self.running:
            self.running, self.exit_code = False, code
            self.job.exits += bool(code)
            self._drop_ring()

    def act(self):
        if self.history is None:
            self._prepare()
        elif self.wanted is not self.told and self.is_in(self.told):
            self._drop_ring()
            self.wanted = self.forming = self.told
            self.job.formers.setdefault(self.told.id, {})[self.task] = self.history, self.last_sum
            self.forming_since = self.job.now
        elif self.forming:
            self._form(self.forming)
        elif self.outcomes:
            self._take(self.outcomes.popleft())
        elif self.ring:
            self._sum(self.ring)

    def is_in(self, view):
        return view.addresses.get(self.task) == self.address

    def _prepare(self):
        if self.is_in(self.told):
            self.history = History()
        elif self.state.standing == Standing.STARTING:
            self.state = MemberState(standing=Standing.PREPARING)
        else:
            donor = self.job.trainers.get(next(iter(self.told.addresses.values()), None))
            if donor and donor is not self.donor and self._reaches(donor):
                self.donor = donor
                donor.askers.append(self)

    def _reaches(self, other):
        return other.running and not self.job.is_cut(self.pod, other.pod)

    def _drop_ring(self):
        if view := self.ring or self.forming:
            self.job.broken.add(view.id)
        self.ring = self.forming = self.summing = None

    def _fail(self, view, suspect=None):
        self._drop_ring()
        self.state = replace(self.state, broken=view.id, suspect=suspect)

    def _form(self, view):
        job, said = self.job, self.job.formers[view.id]
        if len(said) < len(view.addresses) or job.is_split(view):
            absent = [
                task
                for task in neighbours(view, self.task)
                if task not in said or not self._reaches(job.trainers[view.addresses[task]])
            ]
            if absent and view.number > 1 and job.now - self.forming_since > PATIENCE_SECONDS:
                self._fail(view, absent[0])
            elif not absent and view.id in job.broken:
                self._fail(view)
            return
        if view.id in job.broken and job.rng.random() < 0.5:
            job.covered["a view that forms in only some"] += 1
            self._fail(view)
            return
        every = [said[task][0] for task in view.addresses]
        source = history.furthest(every)
        if source is None or not (missed := history.missed(self.history, every[source])):
            assert not (self.holds_state and self.is_blameless), f"{self.address} is left behind"
            job.covered["a newcomer that is left behind"] += 1
            self.exit(exit_codes.TRANSIENT)
        elif not all(history.missed(each, every[source]) for each in every):
            self._fail(view)
        else:
            self.last_sum = said[list(view.addresses)[source]][1]
            job.covered["a sum that is handed over"] += missed.last_sum
            job.covered["a view that is handed over"] += bool(missed.views)
            self.outcomes += [*[self.last_sum] * missed.last_sum, *missed.views, view]
            self.holds_state |= self.history.is_newcomer
            self.history, self.ring, self.forming = every[source].after_forming(view), view, None

    def _sum(self, view):
        """Each is a step, unless the first member asks all to stand by."""
        job, key = self.job, (view.id, self.history.sums)
        entered = job.sums.setdefault(key, {})
        if self.summing != key:
            self.summing = key
            for other, seen, steps, _ in entered.values():
                count = min(len(seen), len(self.seen), 8)
                assert seen[-count:] == self.seen[-count:], f"{other} has had other outcomes"
                assert steps == self.steps, f"{other} has applied other steps"
            self.askers = [each for each in self.askers if self._is_asked_by(each)]
            pauses = self.task == next(iter(view.addresses)) and (self.askers or not view.is_enough)
            entered[self.task] = self.address, self.seen[-8:], self.steps, bool(pauses)
        is_whole = len(entered) == len(view.addresses) and not job.is_split(view)
        if view.id in job.broken and not (is_whole and job.rng.random() < 0.5):
            self._fail(view)
        elif is_whole:
            pauses = any(each[-1] for each in entered.values())
            ticket = f"step {len(self.steps)}" if pauses else None
            self.history, self.last_sum = self.history.after_sum(ticket), (key, ticket)
            self._take(self.last_sum)

    def _is_asked_by(self, other):
        """A newcomer holds its connection until it has joined."""
        if other.donor is self and other.running and not other.seen and self._reaches(other):
            return True
        other.donor = None if other.donor is self else other.donor
        return False

    def _take(self, outcome):
        if isinstance(outcome, View):
            now, before = (set(x.addresses.values()) for x in (outcome, self.view or outcome))
            assert not now & self.gone, "a member that was dropped is back"
            self.view, self.gone = outcome, self.gone | (before - now)
            self.state = replace(self.state, standing=Standing.SURVIVING)
            self.seen.append(outcome.id)
            return
        self.seen.append(outcome)
        key, ticket = outcome
        if not ticket:
            self.steps, self.holds_state = (*self.steps, key), True
            self.job.note_step(self)
        for each in self.askers if ticket else ():
            if each.history is None and self._is_asked_by(each):
                each.steps, each.gone = self.steps, self.gone
                each.history = History(ticket=ticket, is_newcomer=True)
                each.state = MemberState(standing=Standing.SURVIVING)


class SimulatedPod:
    def __init__(self, job, task):
        self.job, self.task, self.generation = job, task, job.generations[task]
        job.generations[task] += 1
        self.id, self.offered = f"{task}.{self.generation}", self._new_address()
        self.trainer = self.order = self.link = self._reported = None
        self.is_leaving, self.acted_at = False, job.now
        if task == LEADER:
            options = {"min_workers": job.min_workers, "generation": self.generation}
            self.rounds = Rounds(job.tasks, leader=LEADER, **options)
            self.links, self.reports, self.admitted = {}, {}, {}

    def _new_address(self):
        return f"{self.task}:{next(self.job.ports)}"

    @property
    def is_running(self):
        return bool(self.trainer and self.trainer.running)

    def act(self):
        self.acted_at = self.job.now
        if self.is_leaving and not self.is_running:
            self.job.remove(self)
        elif self.task == LEADER:
            self._lead()
        else:
            self._follow()

    def _report(self):
        fields = {"leaving": self.is_leaving, "address": None if self.is_running else self.offered}
        if x := self.trainer:
            fields |= {"trainer": x.address, "round": x.round, "state": x.state, "view": x.told}
            fields |= {"running": x.running, "exit_code": x.exit_code}
        if fields != self._reported:
            self._reported, self.report = (
                fields,
                Report(task=self.task, supervisor=self.id, **fields),
            )
        return self.report

    def _lead(self):
        job, rounds = self.job, self.rounds
        for task, link in list(self.links.items()):
            if not link.is_open(self):
                del self.links[task]
                self.reports.pop(task, None)
            elif link.report and not job.is_cut(self, link.follower):
                self.reports[task] = link.report
        if rounds.tasks != job.tasks:
            rounds.resize(job.tasks, job.min_workers)
        before = rounds.line.crashes
        rounds.advance(self.reports | {LEADER: self._report()}, job.now)
        job.crashes += rounds.line.crashes - before
        assert job.crashes <= job.exits, "a crash is counted twice"
        assert not rounds.order.failed
        if rounds.is_hopeless:
            job.start_again()
            return
        for task in self.reports:
            self.links[task].send(rounds.order)
        self._obey(rounds.order)
        if rounds.ending and self.is_running:
            job.checkpoint = self.trainer.steps
            self._kill()

    def _follow(self):
        job, link = self.job, self.link
        if link and not link.is_open(self):
            self.link = self.order = link = None
            self._obey(None)
        if link:
            if link.orders and not job.is_cut(self, link.leader):
                count = job.rng.randint(1, len(link.orders))
                self.order, link.orders = link.orders[count - 1], link.orders[count:]
            link.report = self._report()
        elif (leader := job.pods.get(LEADER)) and not job.is_cut(self, leader):
            self._call(leader)
        self._obey(self.order)

    def _call(self, leader):
        if self.generation >= leader.admitted.get(self.task, 0):
            leader.admitted[self.task] = self.generation
            self.link = leader.links[self.task] = SimulatedLink(self.job, leader, self)
            self.link.report = leader.reports[self.task] = self._report()

    def _obey(self, order):
        trainer = self.trainer
        if not self.is_running:
            if order and order.addresses.get(self.task) == self.offered:
                self.trainer = SimulatedTrainer(self.job, self, order)
                self.job.trainers[self.offered], self.offered = self.trainer, self._new_address()
        elif self.is_leaving:
            trainer.exit(None)
        elif not order:
            if trainer.state.standing == Standing.STARTING or not trainer.is_in(trainer.told):
                self._kill()
        elif (order.round, order.addresses.get(self.task)) == (trainer.round, trainer.address):
            trainer.told = order.view
        else:
            self._kill()

    def _kill(self):
        trainer = self.trainer
        assert not (trainer.holds_state and trainer.is_blameless), f"{trainer.address} is killed"
        trainer.exit(None)


class SimulatedLink:
    def __init__(self, job, leader, follower):
        self.job, self.leader, self.follower = job, leader, follower
        self.report, self.orders, self._sent, self._heard_at = None, [], None, job.now

    def send(self, order):
        if order != self._sent:
            self.orders.append(order)
            self._sent = order

    def is_open(self, end):
        job, other = self.job, self.follower if end is self.leader else self.leader
        if job.now - self._heard_at > SILENCE_SECONDS:
            return False
        if job.is_cut(end, other):
            return True
        self._heard_at = job.now
        is_current = self.leader.links.get(self.follower.task) is self
        return other in job.alive and is_current


class SimulatedJob:
    def __init__(self, seed, covered=None):
        self.rng = rng = random.Random(seed)
        self.covered = Counter() if covered is None else covered
        self.now, self.ports, self.generations = 0.0, itertools.count(), Counter()
        self.min_workers = rng.choice([None, 0, 1])
        self.tasks = _tasks(rng.randint(1, 3))
        # The pods that the operator knows of, and those too that it has given up for lost.
        self.pods, self.alive, self.due = {}, [], {}
        # Until when: a pod is cut off from all, or two from each other.
        self.cuts = {}
        self.trainers, self.formers, self.sums, self.broken = {}, {}, {}, set()
        self.checkpoint, self.crashes, self.exits = (), 0, 0

    def is_cut(self, one, other):
        cuts = self.cuts
        if not cuts or one is other:
            return False
        return (one,) in cuts or (other,) in cuts or (one, other) in cuts or (other, one) in cuts

    def is_troubled(self, pod):
        return self.pods.get(pod.task) is not pod or any(pod in each for each in self.cuts)

    def is_split(self, view):
        if not self.cuts:
            return False
        pods = [self.trainers[address].pod for address in view.addresses.values()]
        return any(self.is_cut(pods[at - 1], pod) for at, pod in enumerate(pods))

    def note_step(self, trainer):
        assert trainer.view.is_enough, "a step without the leader, or with too few"
        if trainer.task != LEADER:
            return
        trainer.pod.rounds.note_step()
        for pod in self.alive:
            if pod.is_running and (other := pod.trainer).holds_state and other.is_blameless:
                count = min(len(other.steps), len(trainer.steps))
                assert other.steps[:count] == trainer.steps[:count], "a step is lost"

    def tick(self, seconds, speed):
        """Each thing that can happen does so with the chance `speed`."""
        self.now, rng = self.now + seconds, self.rng
        if self.cuts:
            self.cuts = {pods: until for pods, until in self.cuts.items() if until > self.now}
        for task in self.tasks:
            if task not in self.pods and self.now >= self.due.get(task, 0):
                self.pods[task] = SimulatedPod(self, task)
                self.alive.append(self.pods[task])
        for pod in list(self.alive):
            is_late = self.now - pod.acted_at >= MAX_LAG_SECONDS
            if (is_late or rng.random() < speed) and pod in self.alive:
                pod.act()
        for _ in range(3):
            for pod in self.alive:
                if (trainer := pod.trainer) and trainer.running and rng.random() < speed:
                    trainer.act()

    def remove(self, pod):
        self.alive.remove(pod)
        if pod.trainer:
            pod.trainer.exit(None)
        self._replace(pod)

    def start_again(self):
        """A new attempt."""
        for pod in list(self.alive):
            self.remove(pod)

    def _replace(self, pod):
        if self.pods.get(pod.task) is pod:
            del self.pods[pod.task]
            self.due[pod.task] = self.now + self.rng.choice([0, 0, 2, 25])

    def _blame(self, *pods):
        for pod in pods:
            if pod.trainer:
                pod.trainer.is_blameless = False

    def disturb(self):
        rng, faults = self.rng, (self._crash, self._lose, self._preempt, self._cut, self._scale)
        if pods := list(self.pods.values()):
            pod = self.pods.get(LEADER) if rng.random() < 0.25 else None
            rng.choices(faults, (3, 3, 1, 3, 1))[0](pod or rng.choice(pods))

    def _crash(self, pod):
        if pod.trainer:
            pod.trainer.exit(KILLED)

    def _lose(self, pod):
        self.covered["a lost leader"] += pod.task == LEADER
        self.remove(pod)

    def _preempt(self, pod):
        pod.is_leaving = True

    def _cut(self, pod):
        rng = self.rng
        other, until = rng.choice(self.alive), self.now + rng.choice([2, 12, 30])
        if pod.task == LEADER or rng.random() < 0.4:
            self.cuts[pod, other] = until
            self._blame(pod, other)
            return
        self.cuts[pod,] = until
        self._blame(pod)
        if rng.random() < 0.3:
            self.covered["an old pod that returns"] += 1
            self._replace(pod)

    def _scale(self, _):
        self.tasks = _tasks(self.rng.randint(1, 4))
        for pod in self.alive:
            if pod.task not in self.tasks:
                self._blame(pod)
                pod.is_leaving = True

    def trains_together(self, steps=0):
        """Whether all tasks have come so far, in one view."""
        if not all(task in self.pods and self.pods[task].is_running for task in self.tasks):
            return False
        trainers = [self.pods[task].trainer for task in self.tasks]
        addresses = {each.task: each.address for each in trainers}
        return all(
            x.ring and x.ring.addresses == addresses and x.holds_state and len(x.steps) >= steps
            for x in trainers
        )

    def settle(self):
        """Until all tasks have taken a step together, with nothing else in sight."""
        deadline, goal = self.now + 300, None
        while not (goal and self.trains_together(goal)):
            assert self.now < deadline, "the tasks do not come together"
            is_waiting = self.cuts or len(self.pods) < len(self.tasks)
            self.tick(1.5 if is_waiting else 0.5, 1)
            if self.cuts or not self.trains_together():
                goal = None
            elif not goal:
                goal = len(self.pods[LEADER].trainer.steps) + 2


def _tasks(workers):
    return [LEADER, *(f"worker-{number}" for number in range(workers))]


def run_schedule(seed, covered=None):
    job = SimulatedJob(seed, covered)
    rng = job.rng
    if rng.random() < 0.9:
        job.settle()
    speed = rng.choice([0.4, 0.7, 0.9])
    for _ in range(rng.randint(2, 6)):
        job.disturb()
        # At once, within the regroup, within the copy, or after them.
        for _ in range(rng.choice([0, 1, 2, 3, 5, 8, 12])):
            job.tick(0.5, speed)
    job.settle()
