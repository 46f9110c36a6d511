"""The state machine. Nothing here does I/O, reads a clock or draws a random number.

A response is a list of `events`. `fold` turns them into `state`, and reports each visible change.
`decide` reads the state and names the next step; `gate` says whether calls may leave.

`events`, `request`, `tools` and `items` are the stored types, and `display` picks the items that
show a call. Their tags are what logs and clients already hold. The rest names no API or protocol.
"""
