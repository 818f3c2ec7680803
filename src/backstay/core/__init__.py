"""Rules that need no I/O.

For all      limits, errors, rejections, names, nesting, money, requests, plans
Text         text, paging, patterns, edits, retyping
Changes      hunks, diffs, merging, documents
Storage      packing, deltas
Secrets      masking, credentials, personal
Behaviour    commands, repeats
"""
