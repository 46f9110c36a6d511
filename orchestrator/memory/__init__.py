"""How a process keeps to `max_held_bytes`, and keeps large work from stalling everyone else.

Each request has a *share* of the process's budget, which its response carries on. Code that is
about to hold something in proportion to what a caller sent or named tells the current share first.
Until a response runs, the share may refuse, which is a 429. After that it only stretches, into a
margin above the limit, and a response fails for memory only when that is used up too.

The share also says whether the work in hand is *large*. Large work runs in one thread, a piece at a
time, and large JSON is written in pieces. Small work runs on the loop, whole.
"""
