"""An agent that an `App` serves as a model."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any

from orchestrator.calls.context import Context
from orchestrator.calls.provider import PYTHON
from orchestrator.core.access import Caller
from orchestrator.core.events import HANDOFF
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.models.names import ModelNames
from orchestrator.sdk.definition import Definition
from orchestrator.sdk.team import OWN_OPTIONS, Roster, RunningTeam
from orchestrator.settings import Settings

DepsFor = Callable[[Context[None]], Awaitable[object]]

_UNSET = Request()
_logger = logging.getLogger(__name__)


def served_agents(
    definitions: Mapping[str, Definition[Any]], settings: Settings, deps_for: DepsFor
) -> tuple[Settings, dict[str, Served]]:
    """Also the settings with the engines and the MCP servers that they bring."""
    names = AgentNames(settings, definitions.keys())
    settings = names.taken_out_of(settings)
    copies: dict[Definition[Any], Definition[Any]] = {}
    definitions = {
        name: each.with_settings(names.taken_out_of, copies) for name, each in definitions.items()
    }
    # A first pass finds every engine, since one more changes what "the only model" means.
    for name, definition in definitions.items():
        settings = Roster(definition, settings, name).settings
    served = {}
    for name, definition in definitions.items():
        roster = Roster(definition, settings, name)
        settings = roster.settings
        served[name] = Served(roster, deps_for, partial(names.is_for, name))
    return settings, served


class AgentNames:
    """`default_model` may name an agent, and a section of its name may give it aliases."""

    def __init__(self, settings: Settings, agents: Collection[str]) -> None:
        self._agents = agents
        self._default = settings.default_model
        self._names = ModelNames(settings.model_copy(update={"default_model": None}))

    def is_for(self, agent: str, asked: str | None) -> bool:
        return self._meant_by(asked or self._default) == agent

    def taken_out_of(self, settings: Settings) -> Settings:
        """No engine has those names, unless their section says more than aliases."""
        models = {
            name: own
            for name, own in settings.models.items()
            if name not in self._agents or own.model_fields_set != {"aliases"}
        }
        changes: dict[str, object] = {} if models == settings.models else {"models": models}
        default = self._meant_by(settings.default_model)
        if default in self._agents and default not in models:
            changes["default_model"] = None
        return settings.model_copy(update=changes)

    def _meant_by(self, asked: str | None) -> str | None:
        if asked is None or asked in self._agents:
            return asked
        return self._names.aliases.get(asked) or self._names.matching(asked)


class Served:
    def __init__(
        self, roster: Roster, deps_for: DepsFor, is_alias: Callable[[str | None], bool]
    ) -> None:
        self._is_alias = is_alias
        self.model = roster.models[roster.entry.name]
        own = [spec.server_label for specs in roster.servers.values() for spec in specs]
        hosted = [spec.kind for member in roster.members.values() for spec in member.hosted]
        self.labels = {PYTHON, HANDOFF, *own, *hosted}
        self.needs = roster.needs()
        if any(any(member.deciders) for member in roster.members.values()):
            raise Problem(
                "A served agent's approvals go to its caller, so it cannot have approve= or "
                "answer=. To decide in this process, use a function as needs_approval, or a guard."
            )
        self._roster = roster
        self._deps_for = deps_for

    def answers_to(self, asked: str | None) -> bool:
        return self._is_alias(asked)

    async def team_for(self, caller: Caller, asked: Request) -> RunningTeam:
        members = self._roster.members.values()
        if asked.answer_schema and any(member.request.answer_schema for member in members):
            why = f"The agent {asked.model!r} has a format of its own for answers. Ask for none."
            raise Problem(why, param="text.format")
        try:
            deps = await self._deps_for(Context(None, caller.user, caller.tenant))
        except Problem:
            raise
        except Exception as error:  # its message was not written for a caller
            _logger.warning("deps_for raised", exc_info=error)
            why = f"The app's deps_for raised {type(error).__name__}."
            raise Problem(why, status=500, code="server_error") from error
        options = (*OWN_OPTIONS, "tool_choice")
        fixed = [name for name in options if getattr(asked, name) != getattr(_UNSET, name)]
        return RunningTeam(self._roster, Context(deps, caller.user, caller.tenant), fixed, asked)
