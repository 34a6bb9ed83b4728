"""One module per format, named `m<number>_<subject>`. Step n upgrades a bank from format n - 1 to format n.

A step has a one-line docstring, which users see, and a function `upgrade_state(store, entry_number, state)`. That
returns the fields of the next state, which the runner appends as log entry `entry_number`. It may add parts named
for that entry, must not change existing parts, and must be idempotent. `state` is plain JSON with the stored keys,
because `State` describes only the latest format.
"""
