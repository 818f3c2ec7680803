"""The command line.

Commands import pydantic-ai only when they come to run an agent, so that the others start at once.
"""
