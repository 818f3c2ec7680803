#!/bin/sh
# Leave a task running on a repository, and print the run's id.
#
#   start.sh ~/project "Replace requests with httpx" 'pytest -q'
set -eu
repository=${1:?Give a repository} task=${2:?Give a task} check=${3:?Give a check}

# It works on a branch of its own, confined to that, and is done only if the check passes.
# Nobody is awake, so it never asks. It stops at $20 or after 8 hours, and can be resumed.
exec backstay run "$task" --dir "$repository" \
  --worktree --sandbox --verify "$check" \
  --no-ask --budget 20 --timeout 8h \
  --detach
