"""The command line.

`commands` reads the arguments, `driving` builds and runs an agent, and `terminal` talks to the
person. `driving` loads pydantic-ai, so a command imports it only when it comes to run an agent.
"""
