#!/bin/sh
# Run pytest as on another platform, from Debian or Ubuntu on x86-64: emulate.sh arm|windows FOLDER [PYTEST ARGUMENTS]
# It needs micromamba and uv, and no root. The emulator, that platform's Python and the packages are kept in FOLDER.
set -eu
project=$(cd "$(dirname "$0")/../.." && pwd)
platform=$1
mkdir -p "$2"
home=$(cd "$2" && pwd)
shift 2

unpack_debian() {
    (cd "$home" && apt-get download "$@" && for file in *.deb; do dpkg -x "$file" system && rm "$file"; done)
}

install_python() {
    subdirectory=$1
    shift
    rm -rf "$home/python"
    micromamba create --quiet --yes --no-pyc --prefix "$home/python" --platform "$subdirectory" \
        --override-channels --channel conda-forge python=3.11 "$@"
}

# Only wheels are taken, so this also shows that the platform needs no compiler to install the project.
install_packages() {
    target=$1
    shift
    cmp -s "$project/pyproject.toml" "$home/pyproject.toml" && return
    uv pip install --quiet --target "$home/packages" --python-platform "$target" --python-version 3.11 \
        --only-binary :all: -r "$project/pyproject.toml" hypothesis onnxruntime pillow pytest "$@"
    cp "$project/pyproject.toml" "$home"
}

arm() {
    if [ ! -e "$home/ready" ]; then
        unpack_debian qemu-user-static
        CONDA_OVERRIDE_GLIBC=2.28 install_python linux-aarch64 sysroot_linux-aarch64=2.28
        touch "$home/ready"
    fi
    install_packages aarch64-manylinux_2_28
    # qemu looks for each file under this root first. The real /proc/cpuinfo describes an x86, and crashes ONNX Runtime.
    root="$home/python/aarch64-conda-linux-gnu/sysroot"
    mkdir -p "$root/proc"
    for cpu in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %s\nFeatures\t: fp asimd crc32 atomics fphp asimdhp asimdrdm asimddp\n' "$cpu"
        printf 'CPU %b\n' 'implementer\t: 0x41' 'architecture: 8' 'variant\t: 0x3' 'part\t: 0xd0c' 'revision\t: 1\n'
    done >"$root/proc/cpuinfo"
    PYTHONPATH="$project:$home/packages" OPRUNTIME_CACHE_DIR="$home/cache" \
        "$home/system/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$root" \
        "$home/python/bin/python3.11" -m pytest "$@"
}

windows() {
    wine="$home/system/usr/lib/wine"
    libraries="$home/system/usr/x86_64-w64-mingw32/lib"
    export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINESERVER="$wine/wineserver64"
    export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=" WINEPATH="Z:$home/python/Library/bin;Z:$libraries"
    if [ ! -e "$home/ready" ]; then
        unpack_debian wine64 libwine libz-mingw-w64
        ln -sf wineserver64 "$wine/wineserver"
        cp "$libraries/zlib1.dll" "$home/system/usr/lib/x86_64-linux-gnu/wine/x86_64-windows"
        CONDA_OVERRIDE_WIN=10 install_python win-64
        "$wine/wine64" reg add 'HKCU\Software\Wine' /v Version /d win10 /f </dev/null >/dev/null
        touch "$home/ready"
    fi
    install_packages x86_64-pc-windows-msvc typer==0.16.0 # the newest typer does not load under Wine 8
    # Python under Wine starts only with pipes for its streams, and a pipeline's status is its last command's.
    echo 1 >"$home/status"
    {
        PYTHONPATH="Z:$project;Z:$home/packages" OPRUNTIME_CACHE_DIR="Z:$home/cache" \
            "$wine/wine64" "$home/python/python.exe" -m pytest -p no:hypothesispytest "$@" && echo 0 >"$home/status"
    } </dev/null 2>&1 | cat
    return "$(cat "$home/status")"
}

cd "$project"
case $platform in
    arm | windows) "$platform" "$@" ;;
    *) echo "the platform is arm or windows, not $platform" >&2 && exit 2 ;;
esac
