"""Where an agent's files live. Each backend is a pydantic-ai `WorkspaceBackend`."""
