"""The features of a deep agent. Each is a pydantic-ai capability that also works alone."""
