"""Where Numba on its own would differ from Python, a compiled env does not, or says so."""

import enum
import functools
import importlib
import inspect
import math
import random
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import pyacrl
from pyacrl.envs.compiled.jit import library
from pyacrl.envs.compiled.jit.refusal import CompileError

compiled = functools.partial(pyacrl.make_vec, vectorization_mode="jit")
GAIN, TABLE = 2, np.arange(3.0)


class Base(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def __init__(self):
        self.case, self.total, self.cells = 0, 0, np.arange(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.pay(action), False, False, {}


def rewards(envs, steps=3):
    envs.reset(seed=0)
    return [envs.step([step % 3])[1].item() for step in range(steps)]


def line_with(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return f'{__file__}", line {first + next(i for i, each in enumerate(lines) if text in each)}\n'


class Turn(enum.IntEnum):
    LEFT, AHEAD, RIGHT = range(3)


class Tricky(Base):
    def step(self, action):
        rng, n = self.np_random, int(action)
        single, small = np.float32(rng.random()), np.uint8(rng.integers(200, 256))
        total = 0.0
        for _ in range(3):
            total += single * 0.1
        before = self.cells
        self.cells = self.cells + n
        order = np.arange(6)
        order[1:] += order[:-1]
        rng.shuffle(order)
        numbers = {
            "weak": total,
            "strong": single * np.float64(0.1),
            "equal": np.float32(0.1) + 0 * single == 0.1,
            "math": math.sin(single) + float(single) * 0.1,
            "wrapped": small + 100,
            "unwrapped": int(small) + 100,
            "negated": -small,
            "division": (-7 - n) // 2 + (-7 - n) % 3 + 2 ** (-1 - n),
            "flags": (single > 0) + (single > 0),
            "kept": before[-1],
            "order": order[-2],
            "rounded": round(n + 0.5),
            "digits": round(0.285 + n, 2) + round(np.float64(0.285 + n), 2) + round(n + 0.125, 2),
            "columns": (np.eye(3)[1:] * n).max(axis=0)[1],
            "masked": np.eye(3)[np.eye(3) > n].sum(),
            "chained": 0.2 < rng.random() < 0.8,
            "stopped": any(rng.random() < 0.5 for _ in range(4)),
            "none": (np.eye(3)[np.arange(3) > 2 * n].sum(axis=1)).size,
            "backwards": [i for i in reversed(range(n, 9, 3))][-2],
            "turn": Turn(action) == Turn.RIGHT,
            "draws": rng.binomial(50, 0.3) + rng.gamma(0.5) + rng.beta(2, 3) + rng.exponential(2),
            "more": rng.geometric(0.2) + rng.lognormal() + rng.laplace() + rng.standard_normal(),
            "chosen": rng.choice((3, 5, 8))
            + rng.permutation(5)[0]
            + rng.integers(3, endpoint=True),
        }
        return 0, 0, False, False, numbers


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_numbers_are_python_s_to_the_last_bit():
    envs, env = compiled(Tricky), Tricky()
    envs.reset(seed=5), env.reset(seed=5)
    for step in range(60):
        found, expected = envs.step([step % 3])[4], env.step(np.int64(step % 3))[4]
        assert {key: found[key].item() for key in expected} == {
            key: np.asarray(value).item() for key, value in expected.items()
        }


class Spent(Exception):
    pass


def last_of(cells, index):
    return cells[index]  # in a function


class Rare(Base):
    """Nothing but case 0 runs before it is compiled."""

    def pay(self, action):
        case, cells = self.case, self.cells
        if case == 1:
            self.total += 0.25
        elif case == 2:
            return last_of(cells, 3 + action)
        elif case == 3:
            cells[-4] = 1
        elif case == 4:
            cells[cells + 1] = 0
        elif case == 5:
            return cells[cells + 1][0]
        elif case == 6:
            return cells[np.ones(2, bool)][0]
        elif case == 7:
            raise Spent(f"action {action} with {self.cells.sum()} left")
        elif case == 8:
            assert action > 5, "too small"
        elif case == 9:
            return 1 / (case - 9)
        elif case == 10:
            return math.sqrt(-case)
        elif case == 11:
            return self.never_set
        elif case == 12:
            return case * 2**62
        elif case == 13:
            return np.uint8(250) + case
        elif case == 14:
            cells[:2] = cells
        elif case == 15:
            return self.np_random.normal(0, -case)
        elif case == 17:
            cells[cells] = cells[:2]
        if case != 16:
            bonus = 1
        return self.total + bonus


def test_an_int_that_holds_a_float_only_in_a_rare_branch_is_widened():
    envs = compiled(Rare)
    envs.set_attr("case", 1)
    assert rewards(envs) == [1.25, 1.5, 1.75]


@pytest.mark.parametrize(
    ("case", "kind", "message", "text"),
    [
        (2, IndexError, "out of bounds", "in a function"),
        (3, IndexError, "out of bounds", "cells[-4]"),
        (4, IndexError, "out of bounds", "cells[cells + 1] ="),
        (5, IndexError, "out of bounds", "cells[cells + 1][0]"),
        (6, IndexError, "mask", "np.ones(2"),
        (7, Spent, "^action 0 with 3 left", "raise Spent"),
        (8, AssertionError, "^too small|^$", "assert action"),
        (9, ZeroDivisionError, "zero", "1 / (case"),
        (10, ValueError, "math domain", "math.sqrt"),
        (11, AttributeError, "never_set", "never_set"),
        (12, OverflowError, "64 bits", "2**62"),
        (13, OverflowError, "uint8", "np.uint8(250)"),
        (14, ValueError, "broadcast", "cells[:2]"),
        (15, ValueError, "out of range", "normal(0"),
        (17, ValueError, "assign|shape", "cells[cells] ="),
        (16, UnboundLocalError, "bonus", "self.total + bonus"),
    ],
)
def test_a_fault_becomes_a_python_error_at_the_user_s_line(rare, case, kind, message, text):
    envs = rare.sibling(1)
    envs.set_attr("case", case)
    with pytest.raises(kind, match=message) as caught:
        rewards(envs)
    assert line_with(last_of if case == 2 else Rare, text) in caught.value.__notes__[0]


@pytest.fixture(scope="module")
def rare():
    return compiled(Rare)


class Scaled(Base):
    def pay(self, action):
        return GAIN * TABLE[action]


def test_code_is_compiled_once_but_never_stale(monkeypatch):
    first, second = compiled(Scaled), compiled(Scaled)
    assert first.program.step_address == second.program.step_address
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert rewards(compiled(Scaled)) == [0, 3, 6]
    monkeypatch.setitem(globals(), "TABLE", TABLE + 1)
    assert rewards(compiled(Scaled)) == [3, 6, 9]

    def pay(self, action):
        return GAIN + TABLE[action]

    monkeypatch.setattr(Scaled, "pay", pay)
    assert rewards(compiled(Scaled)) == [4, 5, 6]
    with pytest.raises(ValueError, match="has changed since the env was compiled"):
        rewards(first)


@pytest.mark.parametrize("name", ["GAIN", "TABLE", "bonus", "level", "costs", "factor"])
def test_a_change_that_the_code_cannot_see_is_an_error(name, monkeypatch):
    settings, costs = types.SimpleNamespace(level=1), {"move": 1}

    class Curriculum(Base):
        factor = 1

        def __init__(self):
            super().__init__()
            self.costs = costs

        def pay(self, action):
            return self.factor * GAIN * TABLE[action] + bonus + settings.level - self.costs["move"]

    bonus = 0
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    envs, agent = compiled(Curriculum), pyacrl.A2C(Curriculum, vectorization_mode="jit").learn(5)
    assert rewards(envs) == [0, 2, 4]
    monkeypatch.setitem(globals(), "GAIN", 2 + (name == "GAIN"))
    TABLE[0] += name == "TABLE"
    bonus += name == "bonus"
    settings.level += name == "level"
    costs["move"] += name == "costs"
    Curriculum.factor += name == "factor"
    for use in (lambda: agent.learn(5), envs.reset, lambda: [envs.step([0]) for _ in range(256)]):
        with pytest.raises(ValueError, match=f"{name} has changed"):
            use()


def test_a_file_that_was_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    source = "def pay(self, action):\n    return 10 if action > 5 else 0\n"
    (file := tmp_path / "edited_pay.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    pay = importlib.import_module("edited_pay").pay
    file.write_text(source.replace("10", "200"))
    with pytest.raises(CompileError, match="if that file has changed"):
        compiled(type("Edited", (Base,), {"pay": pay}))


def test_a_difference_from_python_is_refused(monkeypatch):
    class Wavy(Base):
        def pay(self, action):
            return math.tanh(action)

    monkeypatch.setitem(library.FUNCTIONS, math.tanh, math.sinh)
    with pytest.raises(CompileError, match=r"the reward is 0\.\d+ in Python and .* compiled"):
        compiled(Wavy)


def uses_numpy_s_stream(self, action):
    return np.random.rand()  # here


def uses_python_s_stream(self, action):
    return random.random()  # here


def samples_a_space(self, action):
    return self.action_space.sample()  # here


def counts_in_a_global(self, action):
    global GAIN  # here
    GAIN += 1


def writes_to_a_global(self, action):
    TABLE[action] += 1  # here


def writes_to_a_global_by_another_name(self, action):
    table = TABLE
    table += 1  # here
    return 0


def counts_in_the_class(self, action):
    Base.calls = action  # here


def keeps_a_list(self, action):
    self.history = [self.cells]  # here


def shares_a_list(self, action):
    self.first = self.second = [action]  # here
    return 0


def would_cut_a_float_short(self, action):
    counts = [0, 0]
    counts[0] = 0.5  # here
    return counts[0]


def appends_a_float_rarely(self, action):
    self.history = [1]
    if self.total:
        self.history.append(0.5)  # here
    return sum(self.history)


def names_what_may_not_be_reached(self, action):
    return action and (half := action / 2) and half  # here


def keeps_text(self, action):
    self.phase = "late"  # here


def changes_a_dict_under_two_names(self, action):
    first = {"a": 1}
    second = first
    first["a"] = 2  # here
    return second["a"]


def catches(self, action):
    try:  # here
        return 1 / action
    except ZeroDivisionError:
        return 0


def calls_the_unknown(self, action):
    return np.fft.fft(self.cells)[0]  # here


def mixes_types(self, action):
    either = self.cells if action else 1.0  # here
    return np.sum(either)


def recurses(self, action):
    return self.pay(action - 1) if action else 0  # here


@pytest.mark.parametrize(
    ("pay", "reason"),
    [
        (uses_numpy_s_stream, "draw from self.np_random"),
        (uses_python_s_stream, "draw from self.np_random"),
        (samples_a_space, "draw from self.np_random"),
        (counts_in_a_global, "share a global"),
        (writes_to_a_global, "attributes of self"),
        (writes_to_a_global_by_another_name, "writes to an array that is global"),
        (counts_in_the_class, "attribute of a class"),
        (keeps_a_list, "a list may hold numbers"),
        (shares_a_list, "are one list"),
        (would_cut_a_float_short, "does not fit in a list of int64"),
        (appends_a_float_rarely, "list"),
        (names_what_may_not_be_reached, "put := first"),
        (keeps_text, "holds a str: use an int"),
        (changes_a_dict_under_two_names, "under its one name"),
        (catches, "with `if`"),
        (calls_the_unknown, "fft is not among"),
        (mixes_types, "one dtype and shape"),
        (recurses, "calls itself"),
    ],
)
def test_what_cannot_be_compiled_is_refused_at_its_line(pay, reason):
    with pytest.raises(CompileError, match=reason) as caught:
        compiled(type("Refused", (Base,), {"pay": pay}))
    assert line_with(pay, "# here") in str(caught.value) and len(str(caught.value)) < 600
    assert TABLE.tolist() == [0, 1, 2]


class Shared(Base):
    visits = np.zeros(3)

    def pay(self, action):
        self.visits[action] += 1
        return 0


class SharedList(Base):
    seen = [0]  # noqa: RUF012

    def pay(self, action):
        self.seen[0] += 1
        return 0


class Wordy(Scaled):
    def step(self, action):
        return 0, 0, False, False, {"why": "text"}


class Reseeded(Scaled):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return 0, {}


class Unseeded(Scaled):
    def reset(self, *, seed=None, options=None):
        return self.np_random.integers(2), {}


class Moded(Base):
    def __init__(self, modes):
        super().__init__()
        self.mode = next(modes)

    def pay(self, action):
        return self.mode == "easy"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Shared, "one array for all copies"),
        (SharedList, "one list for all copies"),
        (Wordy, r"(?s)info\['why'\] that is not a number.*def step"),
        (Reseeded, "draw from self.np_random"),
        (Unseeded, "after reset"),
        (functools.partial(Moded, iter(["easy", "hard"])), "self.mode differs between its copies"),
        (lambda: gymnasium.wrappers.ClipReward(Scaled(), 0, 1), "the wrapper ClipReward"),
    ],
)
def test_an_env_that_would_play_otherwise_is_refused(make, reason):
    with pytest.raises(CompileError, match=reason) as caught:
        compiled(make, 2)
    assert not Shared.visits.any() and SharedList.seen == [0] and '", line ' in str(caught.value)
