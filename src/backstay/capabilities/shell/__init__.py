"""Running commands on this machine: confined, and for no longer than their run.

`session.py` has the flow of a command. `layout.py` says what it may reach, `bubblewrap.py` or
`landlock.py` enforces that, and `keeper.py` is the process inside that starts and ends it.
"""
