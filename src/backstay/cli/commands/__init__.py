"""The commands and their options. Importing these is quick: pydantic is not loaded."""
