"""The patterns that allow and deny commands."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.command_patterns import check_pattern, denied, unallowed

PATTERNS = ["pytest *", "git status", "CI=1 make *", "git diff:*", "printf *", "test *"]


def test_lines_as_models_write_them_are_allowed():
    lines = [
        "pytest",
        "pytest -q tests/test_*.py",
        "pytest -k 'a; b' \"c | d\" \"one\\|two$\" a\\ b 'x (#1)'",
        "git status && pytest -x || true",
        "cd /work/app && pytest 2>&1 | tail -n 20",
        "cd sub && pytest && cd .. && pytest",
        "# it's quick\npytest \\\n  -q 2> /dev/null  # so is this",
        "pytest &>/dev/null &",
        "pytest | grep -iE -A 3 'fail|error' | sort -rn | uniq -c | cut -d: -f1 | head -5 | wc -l",
        "pytest |& sed -n '1,40p' | tr -d '\\r'",
        "tail -20 /tmp/backstay-1f/job-2a.log",
        "CI=1 make test",
        "git diff --stat",
    ]
    assert [unallowed(line, PATTERNS, "/work/app") for line in lines] == [None] * len(lines)


def test_a_refusal_names_the_part():
    parts = {f"pytest x {sign} rm x": "rm x" for sign in (";", "&&", "||", "|", "&", "\n")} | {
        "pytest $(rm x) && ls": "$(rm x)",
        'pytest "$(rm x)"': '"$(rm x)"',
        "pytest `rm x`": "`rm x`",
        "pytest <(rm x)": "<(rm x)",
        "pytest {a,b}": "{a,b}",
        "pytest > x": "> x",
        "pytest 2>/dev/nullx": ">/dev/nullx",
        "pytest &>/dev/null rm x": ">/dev/null rm x",
        "pytest \\'; rm x; echo \\'": "rm x",
        "pytest # '\nrm x\n#'": "rm x",
        "pytest a#b; rm x": "rm x",
        "pytest $'\\''; rm x; '": "$'\\''; rm x; '",
        "pytest; cd sub; cd ..": "cd ..",
        "true || cd sub && cd ..": "cd ..",
    }
    whole = ["pytest-evil", "'pytest x/../evil'", "PATH=. pytest", "git status --porcelain", ""]
    whole += ["CI=2 make", "'CI=1' make", "cd", "cd -", "cd ~", "cd /work/app2", "cd s*", "cat x"]
    whole += ["printf -v PATH .", "test -v 'a[$(rm x)]'", "tail /tmp/backstay-1/../job-1.log"]
    filters = ["tail x", "sort -o x", "uniq - x", "grep -r a", "grep a x", "grep -f x", "grep *"]
    filters += ["sed -n '1e rm x'", "sort --compress-program=rm", "tee x", "grep -e a x"]
    parts |= {line: line for line in whole} | {f"pytest | {each}": each for each in filters}
    assert {line: unallowed(line, PATTERNS, "/work/app") for line in parts} == parts


def test_cd_does_not_follow_a_link_out_of_the_folder(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path.parent)
    assert unallowed("cd out && pytest", PATTERNS, str(tmp_path), os.path.realpath) == "cd out"


@pytest.mark.parametrize(
    "line", ["python=1 rm x", "X=/pytest rm x", "./bin/../../bin/rm x", "python[ x ]=1 rm x"]
)
def test_a_wildcard_in_the_program_does_not_let_another_run(line):
    assert unallowed(line, ["python* *", "*/pytest *", "./bin/* *"]) == line


@pytest.mark.parametrize(
    "pattern", ["", "a && b", "a | b", "echo $HOME", "a > b", "Bash(ls:*)", "CI=1", "a 'b"]
)
def test_a_pattern_that_can_never_match_is_refused(pattern):
    with pytest.raises(ValueError, match=r"pattern|no command"):
        check_pattern(pattern)


PIECES = [*"'\"\\#$;&|\n\r ?=`()", "ok", " ok ", "bad", " bad ", "\\\n", " 2>&1", " &>/dev/null"]


@settings(max_examples=5)
@given(st.randoms(use_true_random=True))
def test_the_shell_runs_nothing_else_in_a_line_that_is_allowed(random):
    lines = ("ok " + "".join(random.choices(PIECES, k=random.randint(1, 9))) for _ in range(1500))
    allowed = [line for line in lines if "bad" in line and unallowed(line, ["ok *"]) is None]
    script = 'exec 3>&1; ok() { :; }; bad() { echo "$l" >&3; }; for l; do (eval "$l"; wait); done'
    for shell in ("bash", "sh"):
        ran = subprocess.run([shell, "-c", script, shell, "bad", *allowed], capture_output=True)
        assert (ran.stdout, len(allowed) > 10) == (b"bad\n", True)


def test_deny_sees_a_command_wherever_it_stands():
    rules = ["git push *", "rm -rf *", "curl", "cat .env"]
    lines = [
        *("git push", "ls && git push origin", "git -C app push", "A=1 /usr/bin/git 'push'"),
        *("echo $(git push)", 'echo "`git push`"', "for a in b; do (g\\it push); done &"),
        *("sudo -u me env A=1 git push", "ls | xargs rm -fr", "rm x -r -f", "time curl x"),
        *("bash -lc 'cd a; git push'", "eval git push", "sh <<E\ngit push\nE", "cat a .env"),
        *("git >/dev/null push", "git \\\n push", "if git push; then )", "f() { git push; }"),
    ]
    assert [line for line in lines if not denied(line, rules)] == []
    others = ["git stash push", "git commit -m 'git push'", "echo curl", "rm -r x", "cat .envrc"]
    others += ["cat > notes <<'E'\ngit push isn't run\nE", "git log # git push"]
    assert [line for line in others if denied(line, rules)] == []
    assert denied("ls; git push -f | cat", rules) == "git push -f"
