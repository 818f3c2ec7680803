#!/usr/bin/env bash
# Review the current branch against a base. Writes review.md and fixes.patch to a folder.
#
#   review.sh origin/main /tmp/review
set -euo pipefail
base=$(git merge-base "${1:?Give a base}" HEAD)
out=${2:?Give a folder for the results}
mkdir -p "$out"
if git diff --quiet "$base" HEAD; then
  echo "Nothing to review." >"$out/review.md"
  exit
fi

# The id names the commits, so a job that is run again goes on, and pays for no step twice.
id="review-${base:0:12}-$(git rev-parse --short=12 HEAD)"
task="Review this change for bugs. Fix those that you are sure of, and list the others."

# With --review no command runs, and edits stay in the store: a new checkout loses nothing.
git diff "$base" HEAD | backstay run "$task" --file - --id "$id" \
  --review --no-ask --no-project-config --budget 2 --timeout 15m \
  --verbose >"$out/review.md"
backstay diff "$id" >"$out/fixes.patch"
