"""Rules that need no I/O.

General      limits, errors, rejections, names, tool_names, nesting, money, requests, plans
Text         text, paging, patterns, lookalikes, edits, editor_text, notebooks
Changes      hunks, diffs, merging, documents
Storage      codec, deltas
Masking      masking, credentials, private_keys, settings, secret_names, secret_columns, pii
Behaviour    commands, repeats, volatile
"""
