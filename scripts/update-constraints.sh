#!/bin/sh
# Rewrite constraints/, which has the releases that `make` installs in each environment.
# Usage: scripts/update-constraints.sh [--upgrade]     (without it, the listed releases stay where they still fit)
set -eu
cd "$(dirname "$0")/.."
resolved="$(mktemp)"
trap 'rm -f "$resolved"' EXIT

# write NAME ARGUMENTS_OF_UV...
write() {
    file="constraints/$1.txt"
    shift
    # uv prefers the releases that its output file already lists. A new environment starts from those of the main one.
    if [ -f "$file" ]; then cp "$file" "$resolved"; else cp constraints/main.txt "$resolved"; fi
    "${UV:-.venv/bin/uv}" pip compile --quiet --no-annotate --no-header --output-file "$resolved" "$@"
    # torch stays free, with the CUDA libraries that it chooses, since the right build depends on the machine.
    {
        echo "# Written by scripts/update-constraints.sh."
        grep -Ev '^(torch|torchvision|triton|nvidia-[a-z0-9-]+|cuda-[a-z-]+)==' "$resolved"
    } > "$file"
}

write main "$@" --universal --python-version 3.10 --all-extras pyproject.toml
for requirements in benchmarks/requirements.txt tests/*/requirements.txt; do
    name="$(basename "$(dirname "$requirements")")"
    case "$name" in
        # These two borrow nothing, so they install our dependencies too.
        oldest) write oldest "$@" --python-version 3.10 pyproject.toml "$requirements" ;;
        composer) write composer "$@" --universal --python-version 3.11 pyproject.toml "$requirements" ;;
        *) write "$name" "$@" --universal --python-version 3.11 "$requirements" ;;
    esac
done
