"""Learns an Atari game from its screen, with the deep Q-network of Mnih and others (2013)."""

from __future__ import annotations

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import math
import time

import numpy as np
from atari import STATE, Game, Memory

from master import Cluster
from master.nn import Adam, Conv, Dense, ReLU, Sequential

# Set to learn in minutes, not days. Time is in rounds, in which each emulator takes one step.
EMULATORS, MEMORY = 16, 6_000  # 680 MB of screens
WARM_UP, EXPLORING, TARGET_AGE = 125, 625, 50
BATCH, BATCHES_A_ROUND, LEARNING_RATE = 32, 2, 1e-3
AHEAD, DISCOUNT = 5, 0.95
EPSILON, TEST_EPSILON = 0.03, 0.05  # the share of random actions


def network(actions: int, cluster: Cluster, seed: int) -> Sequential:
    layers = [Conv(16, 8, stride=4), ReLU(), Conv(32, 4, stride=2), ReLU(), Dense(256), ReLU()]
    return Sequential(
        [*layers, Dense(actions)],
        loss="squared_error",
        optimizer=Adam(LEARNING_RATE, epsilon=1e-5),
        random_state=seed,
        cluster=cluster,
    ).build(STATE)


class Agent:
    """`net` learns each action's value. `target`, an older copy, values the states that follow."""

    def __init__(self, actions: int, cluster: Cluster, seed: int) -> None:
        self.net, self.target = network(actions, cluster, seed), network(actions, cluster, seed)
        self.actions, self.rng = actions, np.random.default_rng(seed)
        self.background = np.zeros(STATE[1:], np.float32)

    def see(self, states: np.ndarray) -> np.ndarray:
        """Takes the background away, so that what moves stands out."""
        inputs = states - self.background
        inputs *= 1 / 64
        return inputs

    def choose(self, states: np.ndarray, epsilon: float) -> np.ndarray:
        """The best action in each state or, with probability `epsilon`, any."""
        guesses = self.rng.integers(self.actions, size=len(states))
        if epsilon == 1:
            return guesses
        best = self.net.predict(self.see(states)).argmax(axis=1)
        return np.where(self.rng.random(len(states)) < epsilon, guesses, best)

    def learn(self, memory: Memory) -> None:
        states, actions, rewards, later, worth = memory.sample(BATCH, AHEAD, DISCOUNT, self.rng)
        values = rewards + worth * self.target.predict(self.see(later)).max(axis=1)
        taken = np.eye(self.actions)[actions]
        self.net.train_step(self.see(states), taken * values[:, None], sample_weight=taken)


def train(agent: Agent, games: list[Game], minutes: float, steps: float = math.inf) -> int:
    """Stops after `minutes` or `steps`, whichever comes first. Returns the steps taken."""
    memory, began, taken = Memory(MEMORY, len(games)), time.monotonic(), 0
    while (seconds := time.monotonic() - began) < 60 * minutes and taken < steps:
        states = np.stack([game.state for game in games])
        actions = agent.choose(states, np.interp(memory.time, [WARM_UP, EXPLORING], [1, EPSILON]))
        points, ends = zip(*(game.step(action) for game, action in zip(games, actions)))
        memory.add(states, actions, points, ends)
        taken += len(games)
        if memory.time == WARM_UP:
            agent.background[:] = memory.screens[:WARM_UP].mean(axis=(0, 1))
        if memory.time >= WARM_UP:
            for _ in range(BATCHES_A_ROUND):
                agent.learn(memory)
        if memory.time % TARGET_AGE == 0:
            agent.target.set_weights(agent.net.get_weights())
        if memory.time % 1000 == 0 and (scores := [g.scores[-1] for g in games if g.scores]):
            print(f"{seconds:4.0f} s, {taken} steps: scoring {np.mean(scores):.1f}", flush=True)
    return taken


def mean_score(agent: Agent, name: str, count: int, epsilon: float, seed: int) -> float:
    """Each emulator plays one whole game, so that short games count no more than long ones."""
    games = [Game(name, (seed, 1, number)) for number in range(count)]
    while playing := [game for game in games if not game.scores]:
        actions = agent.choose(np.stack([game.state for game in playing]), epsilon)
        for game, action in zip(playing, actions):
            game.step(action)
    return float(np.mean([game.scores[0] for game in games]))


def train_and_play(
    cluster: Cluster,
    game: str = "breakout",
    minutes: float = 10,
    games: int = 30,
    seed: int = 0,
    steps: float = math.inf,
) -> tuple[float, float, int]:
    """Returns the trained agent's mean score, random play's, and the steps of training."""
    emulators = [Game(game, (seed, 0, number)) for number in range(EMULATORS)]
    agent = Agent(len(emulators[0].actions), cluster, seed)
    taken = train(agent, emulators, minutes, steps)
    trained, random = (mean_score(agent, game, games, each, seed) for each in (TEST_EPSILON, 1))
    return trained, random, taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Breakout", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=10, help="to train; default: %(default)s")
    parser.add_argument("--steps", type=positive, default=math.inf, help="train for no more")
    parser.add_argument("--games", type=positive, default=30, help="to score; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    add_cluster_options(parser)
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be more than 0")

    with connect(options, split="auto") as cluster:
        trained, random, steps = train_and_play(
            cluster, options.game, options.minutes, options.games, options.seed, options.steps
        )
    print(f"Mean score over {options.games} games, after {steps} steps of training: {trained:.2f}")
    print(f"Random play under the same rules: {random:.2f}")


if __name__ == "__main__":
    run_main(main)
