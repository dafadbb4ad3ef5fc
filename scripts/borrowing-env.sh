#!/bin/sh
# Make a virtual environment that borrows torch and all else from the project's, and installs only what differs.
# Usage: scripts/borrowing-env.sh ENV_DIR REQUIREMENTS_FILE [CONSTRAINTS_FILE]
# VENV names the lender. The default is .venv.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: $0 ENV_DIR REQUIREMENTS_FILE [CONSTRAINTS_FILE]" >&2
    exit 2
fi
lender="${VENV:-$(dirname "$0")/../.venv}/bin/python"
if [ ! -x "$lender" ]; then
    echo "$lender is missing. Make the project's environment first." >&2
    exit 1
fi

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$lender" -m venv "$1"
# addsitedir also follows the lender's own .pth files, so an editable install is borrowed too.
"$lender" -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' \
    > "$("$1/bin/python" -c "$packages")/borrowed.pth"
# pip counts borrowed packages as installed, and never removes one from outside the environment.
"$1/bin/python" -m pip install --quiet --no-warn-conflicts --requirement "$2" ${3:+--constraint "$3"}
