"""The code interpreter.

The model's code runs in a *sandbox*: a child process (`sandbox.py`) that runs `kernel.py`, on Monty
or inside bubblewrap (`recipes.py`). Each call leaves a *snapshot* of its variables and files under
its own id. The next call starts from the snapshot of the latest call in its history, so state
follows a session however its history arrives, and two branches never see each other's.

A sandbox that is still at that snapshot is used again (`sandboxes.py`). Any other is given the
files, and the variables if the interpreter can save them, which only Monty can.
"""
