"""`backstay demo`, and the scripted agents that it runs."""
