#!/bin/sh
# Run the kernels' tests on an emulated 64-bit Arm processor, from Linux on any other.
# Needs qemu-aarch64 (Debian's qemu-user), micromamba and pip.
#
#     scripts/check_arm.sh FOLDER [PYTEST OPTION]...
#
# The first run puts an Arm build of Python into FOLDER.
set -eu
mkdir -p "${1:?name a folder for the Arm build of Python}"
folder=$(realpath "$1")
shift
cd "$(dirname "$0")/.."

[ -d "$folder/python" ] || micromamba create --yes --quiet --prefix "$folder/python" \
    --platform linux-aarch64 --channel conda-forge python=3.14 sysroot_linux-aarch64
[ -d "$folder/packages" ] || pip install --quiet --no-warn-conflicts --target "$folder/packages" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version 3.14 \
    --only-binary :all: numpy llvmlite ml_dtypes msgspec gfloat pytest

# The tests left out start another Python, which would not be emulated.
PYTHONPATH="src:$folder/packages" exec qemu-aarch64 \
    -L "$folder/python/aarch64-conda-linux-gnu/sysroot" -E LD_LIBRARY_PATH="$folder/python/lib" \
    "$folder/python/bin/python3.14" -m pytest tests/numeric -k "not (fork or exits or heavy)" "$@"
