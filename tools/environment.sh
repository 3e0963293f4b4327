# Sourced by the other tools. `environment FOLDER NAME [PIP OPTION...]` makes a virtual environment
# with tools/requirements/NAME.txt in it, unless that is already there and up to date.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PINNED=(--constraint tools/requirements/pins.txt)

find_python() {
    local candidate
    for candidate in ${PYTHON:-} python3 python3.11 python3.12 python3.13 python3.14 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "epistore needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    return 1
}

environment() (
    local folder=$1 name=$2 wanted python
    shift 2
    cd "$ROOT"
    wanted=$(cat - pyproject.toml tools/requirements/{pins,"$name"}.txt <<<"$ROOT" | cksum)
    if [[ $(cat "$folder/.installed" 2>/dev/null) != "$wanted" ]]; then
        echo "Installing into $folder. This takes a few minutes, once." >&2
        python=$(find_python)
        "$python" -m venv "$folder"
        "$folder/bin/python" -m pip install --quiet --requirement "tools/requirements/$name.txt" "$@"
        echo "$wanted" >"$folder/.installed"
    fi
)

# `seaweedfs FOLDER` adds the S3 server of the tests to that environment. Without micromamba it does
# nothing, and those tests skip unless `weed` is on the PATH.
seaweedfs() {
    local folder=$ROOT/$1
    if [[ ! -x $folder/bin/weed ]] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$folder/seaweedfs" \
            --override-channels --channel conda-forge seaweedfs=4.18
        ln -sf ../seaweedfs/bin/weed "$folder/bin/weed"
    fi
}
