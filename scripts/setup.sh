# shellcheck shell=bash
# Sourced by the other scripts: makes .venv, puts it on the PATH and defines `install_pyacrl`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools="$root/.venv/build-tools"
unset PYTHONPATH PYTHONHOME  # either could put another pyacrl in front of this one

has_nvidia_card() { nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; }

pip_install() { python -m pip install --quiet --disable-pip-version-check "$@"; }

make_venv() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "Making $root/.venv" >&2
      "$candidate" -m venv --clear "$root/.venv"
      return
    fi
  done
  echo "pyacrl needs Python 3.11 or newer; set PYTHON to the one to use" >&2
  return 1
}

# listed build|run [EXTRA...]: those requirements of pyproject.toml, one a line.
listed() {
  python - "$root/pyproject.toml" "$@" <<'PYTHON'
import sys, tomllib
path, purpose, *extras = sys.argv[1:]
with open(path, "rb") as file:
    listed = tomllib.load(file)
project = listed["project"]
if purpose == "build":
    print(*listed["build-system"]["requires"], "cmake>=3.25", "ninja", sep="\n")
else:
    print(*project["dependencies"], sep="\n")
    for name in extras:  # the list grows where one extra names others
        for each in project["optional-dependencies"][name]:
            if each.startswith("pyacrl["):
                extras += [other.strip() for other in each[len("pyacrl["):-1].split(",")]
            else:
                print(each)
PYTHON
}

# install_requirements [EXTRA...]: does nothing if an earlier run has installed them all.
install_requirements() {
  local wanted installed="$root/.venv/requirements-installed.txt"
  wanted=$(listed run "$@")
  touch "$installed"
  [[ -n $(comm -23 <(sort -u <<<"$wanted") <(sort -u "$installed")) ]] || return 0
  echo "Installing dependencies" >&2
  if [[ ! -s $installed ]] && ! has_nvidia_card; then
    pip_install torch==2.13.0  # the release that the tests are run with
  fi
  pip_install -r <(echo "$wanted")
  echo "$wanted" >>"$installed"
}

# Kept apart from the rest: pythran and torch ask for setuptools releases that exclude each other.
# Kept, unlike pip's isolated ones: headers at a new path would have everything compiled again.
install_build_tools() {
  local wanted
  wanted=$(listed build)
  [[ $wanted != "$(cat "$tools/requirements-installed.txt" 2>/dev/null)" ]] || return 0
  rm -rf "$tools"
  pip_install --no-warn-conflicts --target "$tools" -r <(echo "$wanted")
  echo "$wanted" >"$tools/requirements-installed.txt"
}

# install_pyacrl NAME [PIP OPTION...]: compiles what has changed in build/NAME, then installs.
install_pyacrl() {
  local build="$root/build/$1"
  shift
  install_build_tools
  [[ -d $build ]] || echo "Compiling in $build; the first time takes a few minutes" >&2
  rm -f "$root"/pyacrl/native/*.so  # modules built in place would hide the installed ones
  PYTHONPATH=$tools pip_install --no-build-isolation --no-deps \
    --config-settings=build-dir="$build" "$@" "$root"
}

# As a user has it: with the CUDA module only where there is a card.
install_for_this_machine() {
  local cuda
  cuda=$(has_nvidia_card && echo AUTO || echo OFF)
  install_pyacrl train --config-settings=cmake.define.PYACRL_CUDA="$cuda"
}

# A .venv whose making was cut short has no pip.
[[ -x $root/.venv/bin/python && -x $root/.venv/bin/pip ]] || make_venv
export VIRTUAL_ENV="$root/.venv" PATH="$root/.venv/bin:$PATH"
