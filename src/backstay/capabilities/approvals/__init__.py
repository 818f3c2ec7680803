"""Asking people to approve calls and to answer questions."""
