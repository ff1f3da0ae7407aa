"""DeathOvers-v0: a bowler defends a total in the last two overs of a cricket match.

The probabilities are invented. They follow the game's folklore and no record of real matches.
"""

import functools

import numpy as np

from pyacrl.envs.tables.table import Table

DELIVERIES = ("yorker", "bouncer", "wide yorker", "slower ball")
BATTERS = ("slogger", "scooper", "puller")
OUTCOMES = ("dot", "1", "2", "4", "6", "wide", "wicket")

# The percentage of each outcome, by batter and delivery.
PERCENTAGES = (
    (
        (20, 36, 12, 13, 11, 2, 6),
        (24, 20, 8, 15, 16, 7, 10),
        (28, 30, 8, 13, 6, 10, 5),
        (24, 27, 10, 8, 14, 2, 15),  # swings too early
    ),
    (
        (14, 30, 12, 25, 11, 2, 6),  # ramps it over the keeper
        (31, 24, 8, 11, 8, 7, 11),
        (30, 32, 8, 11, 4, 10, 5),  # cannot reach it
        (16, 32, 14, 17, 11, 2, 8),
    ),
    (
        (27, 41, 11, 8, 4, 2, 7),  # caught on the back foot
        (12, 18, 8, 21, 24, 7, 10),
        (22, 30, 10, 17, 7, 10, 4),
        (17, 28, 12, 13, 16, 2, 12),
    ),
)
_RUNS = (0, 1, 2, 4, 6, 1, 0)
_CHANGES_STRIKER = ("1", "wicket")  # to a batter of any type, each as likely

BALLS = 12
_TARGETS, _WICKETS = range(14, 29), range(2, 5)
# A state's index unravels into runs needed, balls left, wickets in hand and the batter's type.
SHAPE = (_TARGETS[-1] + 1, BALLS + 1, _WICKETS[-1] + 1, len(BATTERS))


@functools.cache
def table() -> Table:
    runs, balls, wickets, batter = np.indices(SHAPE).reshape(len(SHAPE), -1)
    is_over = (runs == 0) | (balls == 0) | (wickets == 0)

    probabilities, next_states = [], []
    for k, outcome in enumerate(OUTCOMES):
        strikers = range(len(BATTERS)) if outcome in _CHANGES_STRIKER else [batter]
        after = runs - _RUNS[k], balls - (outcome != "wide"), wickets - (outcome == "wicket")
        for striker in strikers:
            probabilities.append(np.array(PERCENTAGES)[batter, :, k] / 100 / len(strikers))
            index = np.ravel_multi_index((*after, striker), SHAPE, mode="clip")
            next_states.append(np.where(is_over, np.arange(len(runs)), index))
    following = np.stack(next_states, -1)[:, None]
    is_defended = is_over & (runs > 0)  # level scores count as a defence

    is_start = (balls == BALLS) & np.isin(runs, _TARGETS) & np.isin(wickets, _WICKETS)
    pressure = (runs - 1.7 * balls) / np.sqrt(4 * balls + 4)  # about how many deviations behind par
    features = [runs / 10 - 1, balls / 6 - 1, wickets / 1.5 - 1.5, np.clip(pressure, -4, 4)]
    return Table(
        np.stack(probabilities, -1),
        start=is_start / is_start.sum(),
        rewards=is_defended[following] & ~is_over[:, None, None],
        terminated=is_over[following],
        next_states=following,
        features=np.column_stack([*features, np.eye(len(BATTERS))[batter]]),
        name="DeathOvers-v0",
    )
