"""The balancer's races, as lists of events."""

import random

import pytest

from master.plan.balancer import Action, Balancer, Patience
from master.plan.tasks import Task


class Script:
    """A job whose tasks are digits, each one second of work, and whose devices are letters."""

    def __init__(self, shares_drafts=False, fetch=None, **tasks):
        self.tasks = {digit: Task(1, digit) for own in tasks.values() for digit in own}
        fetch = fetch or (lambda device, digit: 0.1)
        self.balancer = Balancer(
            lambda device, task: fetch(device, task.steps), Patience(), shares_drafts
        )
        planned = {device: [self.tasks[digit] for digit in own] for device, own in tasks.items()}
        assert words(self.balancer.begin(planned, dict.fromkeys(tasks, 1), 0)) == ", ".join(
            f"start {device}" for device in tasks
        )

    def expect(self, *events):
        """An event is its time, its name, its facts, and the decisions that must follow."""
        for now, name, *facts, expected in events:
            facts = [self.tasks.get(fact, fact) for fact in facts]
            assert words(getattr(self.balancer, name)(*facts, now)) == expected, (now, name)

    def finished(self):
        states = self.balancer.devices.items()
        return {d: "".join(task.steps for task in s.finished) for d, s in states if s.finished}


def words(decisions):
    return ", ".join(
        f"{action.name.lower()} {device}{task.steps if task else ''}"
        for action, device, task in decisions
    )


def late_task():
    """Device a is idle, and has begun to duplicate b's task."""
    script = Script(a="1", b="2")
    script.expect(
        (0, "ready", "a", 1, "run a1"),
        (0, "ready", "b", 1, "run b2"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "delivered", "a", "1", "stop a"),
        (1, "stopped", "a", ""),
        (1.5, "tick", "ab", ""),
        (4, "tick", "ab", "start a"),
        (4, "ready", "a", 1, "run a2"),
    )
    return script


def test_a_device_has_two_tasks_computing_and_one_being_delivered():
    Script(a="1234").expect(
        (0, "ready", "a", 3, "run a1, run a2"),
        (1, "computed", "a", "1", 1, "deliver a1, run a3"),
        (2, "computed", "a", "2", 1, "deliver a2"),
        (2, "delivered", "a", "1", "run a4"),
    )


def test_a_long_task_that_is_quick_to_start_is_left_open():
    Script(a="1234", fetch=lambda *_: 0).expect(
        (0, "ready", "a", 3, "run a1, run a2"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (2, "computed", "a", "2", 1, "deliver a2, run a3"),
    )


@pytest.mark.parametrize(("fetch", "decision"), [(0.1, "run a6"), (10, "")])
def test_a_task_is_stolen_only_if_that_pays_after_fetching(fetch, decision):
    Script(a="1", b="23456", fetch=lambda device, _: fetch * (device == "a")).expect(
        (0, "ready", "b", 1, "run b2"),
        (0, "ready", "a", 1, "run a1"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "delivered", "a", "1", decision),
    )


def test_a_device_that_waits_for_memory_keeps_only_its_first_task():
    Script(a="1", b="23", fetch=lambda *_: 10).expect(
        (0, "ready", "a", 3, "run a1, run a3"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "ready", "b", 1, "run b2"),
    )


def test_a_newcomer_steals():
    Script(a="12345").expect(
        (0, "ready", "a", 1, "run a1"),
        (0.5, "joined", "b", 1, "start b"),
        (0.5, "ready", "b", 1, "run b5"),
    )


def test_a_straggler_is_cancelled_once_its_duplicate_has_delivered():
    script = late_task()
    script.expect(
        (5, "computed", "a", "2", 1, "deliver a2"),
        (5, "delivered", "a", "2", "cancel b, stop a"),
    )
    assert script.balancer.is_done and script.balancer.duplicates == 1
    assert script.balancer.devices["b"].overdue(5) == (1, 5)


def test_the_second_result_is_dropped():
    script = late_task()
    script.expect(
        (5, "computed", "b", "2", 5, "deliver b2"),
        (5, "computed", "a", "2", 1, "stop a"),
        (5, "delivered", "b", "2", "stop b"),
    )
    assert script.finished() == {"a": "1", "b": "2"}


def test_a_duplicate_delivers_if_the_winner_fails_while_delivering():
    late_task().expect(
        (5, "computed", "b", "2", 5, "deliver b2"),
        (5, "failed", "b", False, ""),
        (5, "computed", "a", "2", 1, "deliver a2"),
    )


def test_a_task_runs_again_if_the_winner_fails_after_the_other_result_was_dropped():
    late_task().expect(
        (5, "computed", "b", "2", 5, "deliver b2"),
        (5, "computed", "a", "2", 1, "stop a"),
        (5, "failed", "b", False, ""),
        (5, "stopped", "a", ""),
        (5, "tick", "a", "start a"),
        (5, "ready", "a", 1, "run a2"),
    )


def test_a_duplicate_that_became_needless_is_not_run():
    Script(a="1", b="2").expect(
        (0, "ready", "a", 1, "run a1"),
        (0, "ready", "b", 1, "run b2"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "delivered", "a", "1", "stop a"),
        (1, "stopped", "a", ""),
        (4, "tick", "ab", "start a"),
        (4, "computed", "b", "2", 4, "deliver b2"),
        (4, "ready", "a", 1, "stop a"),
    )


def test_results_that_are_lost_with_their_device_are_made_again():
    script = Script(a="1", b="2")
    script.expect(
        (0, "ready", "a", 1, "run a1"),
        (0, "ready", "b", 3, "run b2"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "delivered", "a", "1", "stop a"),
        (1, "stopped", "a", ""),
        (1, "failed", "a", True, "run b1"),
    )
    assert script.balancer.fraction_done == 0


def test_a_late_device_gives_up_all_tasks_of_a_shared_draft():
    Script(a="1", b="23", shares_drafts=True).expect(
        (0, "ready", "b", 2, "run b2, run b3"),
        (0, "ready", "a", 1, "run a1"),
        (1, "computed", "a", "1", 1, "deliver a1"),
        (1, "delivered", "a", "1", "stop a"),
        (1, "stopped", "a", ""),
        (1, "computed", "b", "2", 1, "deliver b2"),
        (1, "delivered", "b", "2", ""),
        (9, "tick", "ab", "cancel b"),
        (9, "failed", "b", False, ""),
        (9, "tick", "ab", "start a"),
        (9, "ready", "a", 2, "run a2, run a3"),
    )


@pytest.mark.parametrize("shares_drafts", [False, True])
def test_in_any_order_of_events_each_task_is_finished_once(shares_drafts):
    for seed in range(150):
        chance = random.Random(seed)
        script = Script(shares_drafts, lambda *_: chance.random(), a="123", b="4567", c="89")  # noqa: B023
        balancer, now = script.balancer, 0.0
        due = [("ready", device, chance.randint(1, 3)) for device in "abc"] + [("joined", "d", 2)]
        for turn in range(2000):
            now += chance.expovariate(1) ** 3
            due = [*dict.fromkeys([*due, ("tick", "abcd")])]
            name, device, *facts = due.pop(chance.randrange(len(due)))
            if name != "tick" and name != "joined" and turn < 60 and chance.random() < 0.1:
                name, facts = "failed", [chance.random() < 0.5]
            if name == "failed":
                due = [event for event in due if event[1] != device]
            for action, device, task in getattr(balancer, name)(device, *facts, now):  # noqa: B020
                answers = {
                    Action.START: ("ready", device, chance.randint(1, 3)),
                    Action.RUN: ("computed", device, task, chance.random()),
                    Action.DELIVER: ("delivered", device, task),
                    Action.STOP: ("stopped", device),
                    Action.CANCEL: ("failed", device, False),
                }
                assert answers[action] not in due, seed
                due.append(answers[action])
            if balancer.is_done:
                break
        assert sorted("".join(script.finished().values())) == sorted(script.tasks), seed
