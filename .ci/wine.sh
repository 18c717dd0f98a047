#!/usr/bin/env bash
# Windows' own Python under Wine, with what the tests need. Needs wine and micromamba.
# usage: wine.sh FOLDER    Afterwards FOLDER/python runs it, on this checkout's source.
set -euo pipefail
mkdir -p "$1"
folder=$(cd "$1" && pwd)
source=$(cd "$(dirname "$0")/../src" && pwd)

# Python 3.12 crashes in Wine 8.
[ -d "$folder/env" ] ||
    micromamba create -q -y -p "$folder/env" --platform win-64 -c conda-forge python=3.11
mapfile -t needs < <(python3 -c '
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$source/../pyproject.toml")
# pip reads markers for this machine, so colorama, which only Windows needs, is named here.
python3 -m pip install -q --upgrade --no-compile --target "$folder/env/Lib/site-packages" \
    --platform win_amd64 --python-version 3.11 --only-binary=:all: \
    "${needs[@]}" colorama hypothesis onnxruntime pillow psutil pytest pytest-xdist soundfile soxr

export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml="
wine winecfg -v win10

# Wheels written in Rust import one function that Wine 8 lacks.
cat >"$folder/prng.c" <<'C'
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *p, unsigned long long n) { return SystemFunction036(p, n); }
C
python3 -m ziglang cc -target x86_64-windows-gnu -shared "$folder/prng.c" -ladvapi32 \
    -o "$folder/env/bcryptprimitives.dll"

cat >"$folder/python" <<LAUNCHER
#!/usr/bin/env bash
set -o pipefail
# NumPy needs Microsoft's ucrtbase, which the environment holds, and not Wine's.
export WINEPREFIX="$WINEPREFIX" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n;$WINEDLLOVERRIDES"
export WINEPATH="Z:$folder/env/Library/bin" PYTHONPATH="Z:$source" LC_ALL=C.UTF-8
# Wine can hand Python a pipe, but not a plain file.
{ wine "$folder/env/python.exe" "\$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat
LAUNCHER
chmod +x "$folder/python"
