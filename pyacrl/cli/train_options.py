"""Reads `pyacrl train`'s options, which go over a config file, a resumed run's, and a preset."""

import ast
import contextlib
import dataclasses
import io
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro

from pyacrl import checks
from pyacrl.cli.arguments import Parser, named_env
from pyacrl.config import CONFIGS
from pyacrl.presets import all_presets, preset
from pyacrl.records.folder import CONFIG, chosen_checkpoint, require_resumable
from pyacrl.runs.job import Job, read_values


class Request(NamedTuple):
    job: Job
    folder: Path | None
    resumes: bool
    trusts_env: bool  # the user named it, rather than the resumed folder
    fork: Path | None = None
    config: Path | None = None


def parse(arguments: Sequence[str], command: str = "train") -> Request:
    parser = Parser(f"pyacrl {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", type=str.lower)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--resume", type=Path, nargs="?", const=True)
    parser.add_argument("--fork", type=Path)
    early, rest = parser.parse_known_args(arguments)
    rest = _with_values([_spelt_out(word) for word in rest])
    folder = early.resume if isinstance(early.resume, Path) else early.out
    if early.resume and (folder is None or early.out not in (None, folder)):
        raise ValueError("name the run once: --resume FOLDER, or --out FOLDER --resume")

    earlier = _earlier_values(folder if early.resume else None, early.fork)
    asked = read_values(early.config) if early.config else {}
    asked |= {"algo": early.algo} if early.algo else {}
    if not {"env"} & (asked | earlier).keys():  # a guess, so that the help shows its preset
        tuned = {env for by_env in all_presets().values() for env in by_env}
        earlier = {"env": next((word for word in rest if word in tuned), "")}

    # The env and --no-preset decide the defaults, so the options may be read twice.
    defaults = Job.from_values(earlier | asked)
    named, job = _read(rest, defaults)
    if (job.env, job.preset) != (defaults.env, defaults.preset):
        defaults = Job.from_values(earlier | asked | {"env": job.env, "preset": job.preset})
        named, job = _read(rest, defaults)
    if not job.env and (early.resume or early.fork):
        raise ValueError("this run's env was passed in Python: name it here, as module:name")
    if not job.env:
        raise ValueError(f"name an env, as in `pyacrl {command} CartPole-v1`")

    trusts_env = bool(named or "env" in asked)
    if early.resume:
        _require_same_run(job, earlier, folder)
    if early.fork and (job.seeds > 1 or job.algo != earlier["algo"]):
        raise ValueError(f"a fork of {early.fork} is one run of {earlier['algo'].upper()}")
    if job.eval_env == "":
        raise ValueError("this run's eval_env was passed in Python: name it with --eval-env")
    trusts_eval_env = "eval_env" in {*asked, *named_options(rest)}
    if (":" in job.env and not trusts_env) or (":" in (job.eval_env or "") and not trusts_eval_env):
        way = ["--resume", str(folder)] if early.resume else ["--fork", str(early.fork)]
        command = shlex.join(["pyacrl", "train", *imports(job), *way])
        raise ValueError(f"this run's env imports a module; if you trust it: {command}")
    named_env(job.env)
    named_env(job.eval_env or "")
    if job.preset and not job.is_tuned and not (early.resume or early.fork):
        given = {k: v for k, v in vars(job.settings).items() if k in {*asked, *named_options(rest)}}
        job = job.with_settings(**preset(job.algo, job.env, given) | given)
    return Request(job, folder, bool(early.resume), trusts_env, early.fork, early.config)


def imports(job: Job) -> list[str]:
    """The arguments that let a job import its envs' modules."""
    scored = ["--eval-env", job.eval_env] if job.eval_env and ":" in job.eval_env else []
    return [job.env, *scored] if ":" in job.env else scored


def _earlier_values(resumed: Path | None, fork: Path | None) -> dict[str, Any]:
    if resumed and fork:
        raise ValueError("--resume goes on in a run's folder, and --fork in a new one: give one")
    if resumed:
        require_resumable(resumed)
        return read_values(resumed / CONFIG) | {"preset": False}  # which may have changed since
    if fork is None:
        return {}
    chosen_checkpoint(fork, best=False)  # a typo need not wait for torch
    from pyacrl.runs.training import fork_values

    return fork_values(fork)


def named_options(arguments: Sequence[str]) -> list[str]:
    """As settings spell them: --no-normalize and --n-steps=5 give normalize and n_steps."""
    words = [word.partition("=")[0].replace("-", "_") for word in arguments if word[:2] == "--"]
    return [re.sub("^__(no_)?", "", word) for word in words if word != "__"]


def _spelt_out(word: str) -> str:
    """1e6 as 1000000, which an integer option takes too."""
    found = re.fullmatch(r"(--[\w-]+=)?(\d+(?:\.\d+)?[eE]\+?\d\d?)", word)
    is_whole = found and float(found[2]).is_integer()
    return f"{found[1] or ''}{int(float(found[2]))}" if found and is_whole else word


def _with_values(words: list[str]) -> list[str]:
    """Lets an option that is True, False or None be given as a flag, like its neighbours."""
    result = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        found = re.fullmatch(r"--(no[-_])?(normalize[-_](?:observations|rewards))", word)
        is_flag = found and following not in ("True", "False", "None")
        result.append(f"--{found[2]}={not found[1]}" if found and is_flag else word)
    return result


def _keyword(word: str) -> tuple[str, Any]:
    """The value is a Python literal, or true or false, or else text."""
    name, is_pair, text = word.partition("=")
    if not (is_pair and name.isidentifier()):
        raise ValueError(f"--env-kwargs takes NAME=VALUE, not {word!r}")
    try:
        return name, ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (SyntaxError, ValueError):
        return name, text


def _require_same_run(job: Job, earlier: dict[str, Any], folder: Path) -> None:
    old, new = Job.from_values(earlier).values(), job.values()
    if new["seeds"] > old["seeds"] > 1:  # more seeds may join
        old["seeds"] = new["seeds"]
    old["env"] = old["env"] or new["env"]  # it was passed in Python
    for name in ("env", "algo", "seed", "seeds"):
        if new[name] != old[name]:
            raise ValueError(f"the run in {folder} has {name} {old[name]}, not {new[name]}")


def _read(arguments: Sequence[str], job: Job) -> tuple[str, Job]:
    kind, keywords = type(job.settings), job.settings.env_kwargs
    hidden = [("env_kwargs", tyro.conf.Suppress[str], "")]  # it is an option of its own below
    unchecked = {"__post_init__": lambda _: None}  # until a new rate has taken its floor along
    shown = dataclasses.make_dataclass(
        "Settings", hidden, bases=(kind,), namespace=unchecked, frozen=True, kw_only=True
    )
    defaults = shown(**vars(job.settings) | {"env_kwargs": ""})

    def train(
        env: Annotated[str, tyro.conf.arg(metavar="ENV")] = "",
        /,
        settings: Annotated[shown, tyro.conf.arg(name="")] = defaults,  # type: ignore[valid-type]
        algo: Annotated[str, tyro.conf.arg(metavar=f"{{{','.join(CONFIGS)}}}")] = job.algo,
        env_kwargs: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")] = (),
        out: Path | None = None,
        resume: Path | None = None,
        fork: Path | None = None,
        config: Path | None = None,
        seeds: int = job.seeds,
        eval_episodes: int = job.eval_episodes,
        eval_every: int | None = job.eval_every,
        eval_env: str | None = job.eval_env,
        preset: bool = job.preset,
        log_every: int | None = job.log_every,
        tensorboard: bool = job.tensorboard,
    ) -> tuple[str, dict[str, Any]]:
        """Train an agent in a run folder, and evaluate it.

        Args:
            env: An id, such as CartPole-v1, or module:name for an env of your own.
            algo: The algorithm. It decides which settings there are.
            env_kwargs: Keywords for the env, such as g=3.7 or map_name=8x8.
            out: A new folder for the run; by default, the next free one under runs/.
            resume: Go on with the run in this folder, or without a value, the one in --out.
            fork: Go on from this run or checkpoint in a new folder, and leave it as it is.
            config: A TOML file of these options. The command line overrides it.
            seeds: Train this many seeds across the cores, counting up from --seed or 0.
            eval_episodes: Greedy episodes to play for a score; 0 for none.
            eval_every: Score on the way, after every so many env steps, and keep the best.
            eval_env: An id or module:name to score on; by default, the training env.
            preset: Start from the env's tuned settings, or else from the general preset.
            log_every: Env steps between rows of metrics; by default, 100 to 1,000 rows a run.
            tensorboard: Write the metrics for TensorBoard too.
        """
        logging = {"log_every": log_every, "tensorboard": tensorboard}
        scoring = {"seeds": seeds, "eval_episodes": eval_episodes}
        scored = {"eval_every": eval_every, "eval_env": eval_env}
        given = {"env_kwargs": keywords | dict(map(_keyword, env_kwargs))}
        named = {k: v for k, v in vars(settings).items() if k in named_options(arguments)}
        return env, {
            "settings": kind.from_settings(
                vars(settings) | job.settings.with_bounds(named) | given
            ),
            "preset": preset,
        } | logging | scoring | scored

    _require_known_options(arguments, job.algo)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            env, options = tyro.cli(train, args=list(arguments), prog="pyacrl train")
    except SystemExit as ending:
        if not ending.code:
            raise
        raise ValueError(_plain(complaint.getvalue())) from None
    return env, Job(env=env or job.env, algo=job.algo, **options)


def _require_known_options(arguments: Sequence[str], algo: str) -> None:
    names = [*Job.keys(algo), "out", "resume", "fork", "config", "help"]
    known = [f"--{name.replace('_', '-')}" for name in names if name != "env"]
    given = [f"--{name.replace('_', '-')}" for name in named_options(arguments)]
    checks.known_names(f"{algo.upper()} option", given, known)


def _plain(panel: str) -> str:
    """The words in one of tyro's boxed errors, less its title and its advice."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", panel).splitlines()
    words = " ".join(
        line.strip("│ ") for line in lines if line.startswith("│") and "──" not in line
    )
    return re.split("For full helptext|Argument helptext", words or panel)[0]
