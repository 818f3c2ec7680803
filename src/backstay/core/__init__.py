"""Rules that need no I/O.

General      limits, errors, rejections, names, tool_names, nesting, peer_options
Values       money, durations, days, requests, plans
Text         text, paging, patterns, lookalikes, edits, editor_text, terminal_text, notebooks
Changes      hunks, diffs, merging, documents, clashes, entries, renames
Storage      codec, deltas
Masking      masking, credentials, private_keys, secret_settings, secret_names, secret_columns, pii
Behaviour    command_patterns, repeats, volatile
"""
