"""How tasks are owned, and how they are cancelled.

Every task belongs to an anyio task group, and has ended when its group has. The rule for
cancellation:

1. Work is cancelled through a cancel scope, and a deadline is a cancel scope too.
2. In a cancelled scope every wait fails, not only the first. So a clean-up that has to wait is
   shielded, and has a deadline.
3. What a wait has brought is appended to the log before the next wait. A cancellation can then
   lose work that was under way, and never what was learned.
4. Code that is written for plain asyncio expects to be cancelled once. Users' tools and
   SQLAlchemy are such code, and run under `cancelled_once`.
"""
