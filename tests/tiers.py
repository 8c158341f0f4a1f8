"""`--tier`: parts of the suite, by what they need. Each test is in exactly one."""

from tests import support

NAMES = ("quick", "bubblewrap", "landlock", "docker")
# For the tests that do not take the `backend` fixture. Those that are not listed open the default sandbox.
_BY_PATH = {
    "quick": (
        "backends/test_link",
        "backends/test_pulling",
        "backends/test_seccomp",
        "checkpoints/test_changes",
        "checkpoints/test_history",
        "checkpoints/test_meanwhile",
        "checkpoints/test_round_trips",
        "checkpoints/test_samples",
        "git/",
        "guardrails/test_audit",
        "guardrails/test_exec_rules",
        "guardrails/test_proxy",
        "guardrails/test_reach",
        "guardrails/test_redaction",
        "guardrails/test_routes",
        "guardrails/test_rules",
        "kubernetes/",
        "policy/",
        "protection/test_decisions",
        "surface/",
        "workspace/",
    ),
    "docker": ("adapters/", "backends/test_docker", "backends/test_engines", "machine/", "server/"),
}


def tier_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backend = parameters.get("backend")
    if backend == "trusted":
        return "quick"
    if backend in support.DOCKER:
        return "docker"
    if backend in support.LANDLOCK:
        return "landlock"
    if backend is None:
        for tier, paths in _BY_PATH.items():
            if item.nodeid.removeprefix("tests/").startswith(paths):
                return tier
    return "bubblewrap"


def select(config, items):
    if wanted := config.getoption("--tier"):
        config.hook.pytest_deselected(items=[item for item in items if tier_of(item) != wanted])
        items[:] = [item for item in items if tier_of(item) == wanted]
