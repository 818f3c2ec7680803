"""Errors for the options of pydantic-deep and artifactr, which say what to use instead."""

from collections.abc import Iterable, Mapping

_HARNESS = "from pydantic-ai-harness, to `capabilities`"

# Each key lists the options that share an answer.
PYDANTIC_DEEP = {
    "interrupt_on": 'Add `Approvals(ask=["execute", "write"])` to `capabilities`.',
    "include_skills skill_directories skills": f'Add `Skills("folder")`, {_HARNESS}.',
    "include_memory memory_dir memory_namespace": f"Add `Memory(...)`, {_HARNESS}.",
    "web_search": "Add pydantic-ai's `WebSearch()` to `capabilities`.",
    "web_fetch": "Add pydantic-ai's `WebFetch()` to `capabilities`.",
    "thinking": 'Add pydantic-ai\'s `Thinking("high")` to `capabilities`.',
    "tool_search": "Add pydantic-ai's `ToolSearch()` to `capabilities`.",
    "instrument": "Add pydantic-ai's `Instrumentation()` to `capabilities`.",
    "fallback_model": "Add pydantic-ai's `ModelFallback(model)` to `capabilities`.",
    "history_processors": "Add pydantic-ai's `ProcessHistory(function)` to `capabilities`.",
    "workspace backend": "Give it to the run: `agent.run(..., deps=DeepAgentDeps(backend))`.",
    "include_filesystem": "Use `files=`.",
    "include_execute": "Give the run a `LocalBackend(folder, commands=True)`.",
    "edit_format": "Leave it out: `edit` replaces a passage of text.",
    "include_todo include_current_todos": "Use `planning=`.",
    "include_subagents include_builtin_subagents subagent_registry": "Use `subagents=`.",
    "include_plan plans_dir include_teams": "Describe each child: `subagents=[SubAgent(...)]`.",
    "max_nesting_depth": "Use `subagents=SubAgents(max_depth=...)`. 1 allows no grandchildren.",
    "subagent_extra_toolsets": "Use `SubAgent(..., toolsets=[...])`.",
    "subagent_usage_limits": "Use `SubAgent(..., capabilities=[CostTracking(budget_usd=...)])`.",
    "subagent_ask_timeout_seconds": "Children ask a person: use `Approvals(expires_after=...)`.",
    "extra_toolsets mcp_servers": "Put them in `toolsets=`.",
    "cost_budget_usd": "Use `cost_tracking=CostTracking(budget_usd=...)`.",
    "context_manager_max_tokens": (
        "Use `context_manager=ContextManagerCapability(context_window=...)`."
    ),
    "summarization_model": "Use `context_manager=ContextManagerCapability(summary_model=...)`.",
    "max_binary_content": "Leave it out: `context_manager` fits images to the provider's limits.",
    "include_history_archive history_messages_path": (
        "Leave it out: the model can read all that leaves its context, in .backstay/."
    ),
    "include_checkpoints checkpoint_frequency max_checkpoints checkpoint_store": (
        "Use `durable=True`, which records every step. `Store.fork` goes back to one."
    ),
    "forking": "Use `durable=True`, and `Store.fork` to branch off at a step.",
    "message_queue": "Use `durable=True`, and `Store.say` to send the run a message.",
    "hooks middleware": "Add a capability with hooks, or a `ToolGuard`, to `capabilities`.",
    "on_cost_update on_context_update": (
        "Add a capability whose `after_model_request` reads `response.usage`."
    ),
    "on_before_compress on_after_compress on_eviction": (
        "Add a capability whose `before_model_request` looks at the messages."
    ),
    "context_files context_discovery output_style styles_dir": (
        "Put the text in `instructions=`. The command reads AGENTS.md by itself."
    ),
    "periodic_reminder": f"Add `SystemReminders(...)`, {_HARNESS}.",
    "include_liteparse": f"Add `ConvertFiles()`, {_HARNESS}.",
    "include_monitoring": "Leave it out: a command that ends in `&` runs on, and has a log.",
    "include_improve": "Leave it out: Backstay has nothing like it.",
}
PYDANTIC_DEEP_DEPS = {
    "ask_user": "Add `Approvals(handler=...)` to the agent's `capabilities`.",
    "uploads": "Use `backend=StateBackend({path: content})`.",
    "todos share_todos": "Leave it out: each run keeps its own plan, with the `todo` tool.",
    "subagents": "Give the agent `subagents=`.",
    "checkpoint_store message_queue": "Give the agent `durable=Durable(store)`.",
}
PYDANTIC_DEEP_SUBAGENT = {
    "preferred_mode": "Leave it out: the `task` calls of one response run in parallel.",
    "typical_complexity typically_needs_context extra": "Leave it out, or put it in `description`.",
    "can_ask_questions max_questions": "Children ask a person: give the agent `Approvals()`.",
    "agent agent_factory agent_kwargs": "Give `model`, `tools`, `toolsets` and `capabilities`.",
    "context_files": "Put the text in `instructions`.",
    "max_retries retry_on retry_initial_delay retry_max_delay retry_backoff_multiplier "
    "retry_jitter": "Leave it out: a child's failed requests are tried again.",
    "on_failure contain_errors": "Leave it out: the parent's model is told if a child fails.",
}
ARTIFACTR = {
    "types": "Give them to the handle: `store.workspace(name, actor=..., types=[...])`.",
    "ask": "Add `Approvals()` to `capabilities`, which offers `ask_user`.",
    "max_render_chars": "Use `briefing_chars=`.",
    "max_summary_chars": "Leave it out: the thread's history has whole arguments and results.",
    "notices": "Leave it out: whatever is posted in the thread reaches the model.",
}


def refuse(given: Iterable[str], table: Mapping[str, str]) -> None:
    """Raise a `TypeError` that says what to do about each given option that is in the table."""
    lines = [
        f"  {name}: {advice}"
        for name in given
        for names, advice in table.items()
        if name in names.split()
    ]
    if lines:
        peer = "artifactr" if table is ARTIFACTR else "pydantic-deep"
        opening = f"Backstay does not take these options of {peer}:"
        raise TypeError("\n".join([opening, *lines, "See docs/moving.md."]))
