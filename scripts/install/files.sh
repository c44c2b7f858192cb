#!/bin/sh
# files.sh install BUILD VERSION, or files.sh uninstall; under $DESTDIR$PREFIX.
# The programs find each other relative to themselves, so the layout below the prefix is fixed.
set -eu
case $PREFIX in /*) ;; *) echo "PREFIX must be an absolute path, not $PREFIX" >&2 && exit 2 ;; esac
root=${DESTDIR:-}$PREFIX
verb=$1 build=${2:-} version=${3:-}

# put MODE TARGET COMMAND...: the target gets what the command prints. It is a new file, so that a
# running job keeps the old one.
put() {
    mode=$1 target=$root/$2
    shift 2
    if [ "$verb" = uninstall ]; then
        rm -f "$target"
        return
    fi
    (umask 022 && mkdir -p "$(dirname "$target")")
    "$@" >"$target.new"
    chmod "$mode" "$target.new"
    mv -f "$target.new" "$target"
}

pkg_config_file() {
    # shellcheck disable=SC2016 # pkg-config expands it
    rpath=' -Wl,-rpath,${libdir}'
    [ "$PREFIX" != /usr ] || rpath=
    cat <<END
prefix=$(printf %s "$PREFIX" | sed 's/[^[:alnum:]/._+-]/\\&/g')
libdir=\${prefix}/lib

Name: accel
Description: The runtime of accel-launch
Version: $version
Cflags: -I\${prefix}/include
Libs: -L\${libdir}$rpath -laccel
END
}

for name in launch config ctl; do
    put 755 "bin/accel-$name" cat "$build/bin/accel-$name"
    put 644 "share/bash-completion/completions/accel-$name" cat scripts/install/completion.bash
done
put 644 share/zsh/site-functions/_accel cat scripts/install/completion.zsh
for name in accel-stack accel-self-test hwloc.so mpi.so pmix.so; do
    if [ "$verb" = uninstall ] || [ -e "$build/libexec/accel/$name" ]; then
        put 755 "libexec/accel/$name" cat "$build/libexec/accel/$name"
    fi
done
for source in launcher/python/*.py; do
    put 644 "libexec/accel/python/${source##*/}" cat "$source"
done
put 644 lib/libaccel.so.0 cat "$build/lib/libaccel.so.0"
put 644 include/accel.h cat runtime/include/accel.h
put 644 lib/pkgconfig/accel.pc pkg_config_file
put 644 lib/cmake/accel/accel-config.cmake cat scripts/install/accel-config.cmake
put 644 lib/cmake/accel/accel-config-version.cmake \
    sed "s/@VERSION@/$version/" scripts/install/accel-config-version.cmake
put 644 share/doc/accel/copyright cat LICENSE
for source in man/*.md; do
    page=$(basename "$source" .md)
    put 644 "share/doc/accel/$page.md" cat "$source"
    if [ "$verb" = uninstall ] || command -v lowdown >/dev/null; then
        put 644 "share/man/man${page##*.}/$page" \
            lowdown -s -Tman -M "title=${page%.*}" -M "section=${page##*.}" "$source"
    fi
done

if [ "$verb" = uninstall ]; then
    rm -f "$root/lib/libaccel.so"
    rm -rf "$root/libexec/accel/python" # with what Python has compiled there
    rmdir "$root/libexec/accel" "$root/lib/cmake/accel" "$root/share/doc/accel" 2>/dev/null || true
    exit
fi
ln -sf libaccel.so.0 "$root/lib/libaccel.so"
command -v lowdown >/dev/null ||
    echo "Without lowdown there are no man pages; the manual is in $PREFIX/share/doc/accel."
echo "Installed in $root"
