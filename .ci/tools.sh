# What the scripts that build or try wheels share. It needs only Python 3.11 or later, with venv.
shopt -s inherit_errexit  # or a check within $(...) could not fail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$repository/build/platforms
export PATH=$work/tools/bin:$PATH UV_NO_PROGRESS=1

# debian PACKAGE...: installs those that are missing.
debian() {
  if ! dpkg -s "$@" >/dev/null 2>&1; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "$@" >/dev/null
  fi
}

# python_for PLATFORM VERSION: prints the folder of conda-forge's Python, with its headers.
python_for() {
  python "$repository/.ci/fetch_python.py" "$1" "$2" "$work/python/$1-$2"
  echo "$work/python/$1-$2"
}

# unpack WHEEL PLATFORM FOLDER: installs what a wheel for Python 3.12 needs, for another platform.
unpack() {
  uv pip install -q --python-version 3.12 --python-platform "$2" --only-binary :all: \
    --link-mode copy --target "$3" "forerun[test] @ $1"
}

# on_linux DIR: installs this machine's wheel from DIR in $work/linux, and fetches the small models.
on_linux() {
  uv venv -q --clear --python "$(python_for linux-64 3.12)/bin/python" "$work/linux"
  uv pip install -q --python "$work/linux" "forerun[test] @ $(echo "$1"/*abi3*linux*x86_64.whl)"
  for size in 135M 360M; do "$work/linux/bin/forerun" pull "HuggingFaceTB/SmolLM2-$size-Instruct"; done
}

python3 -m ensurepip --version >/dev/null 2>&1 || debian ca-certificates python3-venv
[[ -d $work/tools ]] || python3 -m venv "$work/tools"
pip install -q abi3audit auditwheel cmake delvewheel nanobind ninja py-rattler==0.30.0 uv \
  "$(grep -o 'ziglang==[0-9.]*' "$repository/pyproject.toml")"
